"""Reports, figures and the anonymous bundle."""
