"""Identifiers of result cells."""


def build_cell_id(unit_id: str, *parts: str) -> str:
    """Join `unit_id` and `parts` with ` | `, escaping `|` in `parts` so that ids are unique."""
    return " | ".join([unit_id, *(part.replace("%", "%25").replace("|", "%7C") for part in parts)])
