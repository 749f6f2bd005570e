"""`probeshift serve`: an OpenAI-compatible proxy that selects among an upstream's replies privately."""
