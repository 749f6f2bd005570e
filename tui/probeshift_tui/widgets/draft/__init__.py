"""Steps of the draft wizard."""
