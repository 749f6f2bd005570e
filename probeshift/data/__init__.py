"""Table readers, data validation and the built-in data."""
