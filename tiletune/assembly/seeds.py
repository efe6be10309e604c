"""Random streams that follow from the run's seed, so that no random state needs saving."""

import hashlib


def derived_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])
