"""Seeds derived from the identity of a computation, independent of execution order and sharding."""

import hashlib
import json


def derive_seed(*key: str | int | float) -> int:
    """Return a 32-bit seed that depends only on `key`, on every machine and release."""
    return int.from_bytes(hashlib.sha256(json.dumps(key).encode()).digest()[:4])
