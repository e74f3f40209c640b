"""Seeds derived from names, so that no random draw depends on what was drawn before it."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that is the same in every process."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
