"""Identifying data by its values, whatever its dtype and memory order."""

import hashlib
import json

import xxhash

from widelimit._util.checks import Array
from widelimit._util.equal_samples import canonical_blocks
from widelimit._util.rows import Rows


def data_hash(x: Array) -> str:
    digest = xxhash.xxh3_128(repr(x.shape).encode())
    if isinstance(x, Rows):
        digest.update(b"rows" + b"".join(map(xxhash.xxh3_128_digest, x.contents())))
        return digest.hexdigest()
    for _, block in canonical_blocks(x):
        digest.update(block.data)
    return digest.hexdigest()


def json_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
