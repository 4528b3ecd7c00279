"""Seeds that depend on what is being drawn, never on what was drawn before."""

import hashlib


def seed_for(*parts: object) -> int:
    digest = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:7], "little")
