"""Expected outcomes of the selection mechanisms."""
