"""Views of the results screen, one per tab."""
