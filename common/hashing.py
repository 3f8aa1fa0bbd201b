"""Content digests."""

import json

import xxhash

_encode = json.JSONEncoder(sort_keys=True, check_circular=False).encode  # json.dumps would create an encoder per call


def compute_digest(*values: object) -> str:
    """Return the XXH3-64 of the JSON-serializable `values`, as 16 hex digits."""
    return xxhash.xxh3_64_hexdigest(_encode(values).encode())
