"""Sequence names may be personal data, such as e-mail addresses, so models and their files contain only hashes."""

import hashlib


def hash_sequence_name(name: str) -> str:
    """Return the key of a named sequence. "" denotes the default sequence and is returned unchanged."""
    return hashlib.sha256(name.encode()).hexdigest()[:32] if name else ""


def migrate_sequence_keys(keys: list[str]) -> list[str]:
    """Hash the plaintext names that format 1 stores. The key of a default sequence starts with NUL, and is kept."""
    return [key if key.startswith("\0") else hash_sequence_name(key) for key in keys]
