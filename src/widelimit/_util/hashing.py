"""Identifying data by its values, whatever its dtype and memory order."""

import hashlib
import json
from typing import Any, Self

import numpy as np
import xxhash

from widelimit._util.checks import Array
from widelimit._util.equal_samples import canonical_blocks, contents
from widelimit._util.rows import Rows
from widelimit._util.saved import Saved


class OwnStep(Saved):
    """Marks widelimit's preprocessing steps. Their fitted state is plain data, and includes a `fingerprint_`."""

    fingerprint_: str

    def _fit_bytes(self, x: Array) -> int:
        return 0

    def _fit_checked(self, x: Array, content_hash: str) -> Self:
        """`fit`, for samples that are checked and hashed already."""
        raise NotImplementedError

    def _transform_checked(self, x: Array) -> Array:
        raise NotImplementedError


def data_hash(x: Array) -> str:
    digest = xxhash.xxh3_128(repr(x.shape).encode())
    if isinstance(x, Rows):
        digest.update(b"rows" + b"".join(map(xxhash.xxh3_128_digest, x.contents())))
        return digest.hexdigest()
    for _, block in canonical_blocks(x):
        digest.update(block.data)
    return digest.hexdigest()


def same_samples(x1: Array, x2: Array) -> bool:
    return x1.shape == x2.shape and data_hash(x1) == data_hash(x2)


def sample_hashes(x: Array) -> Array:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, contents(x)), np.uint64, len(x))


def settings_of(step: Any) -> dict[str, float]:
    return {name: float(value) for name, value in step.get_params().items()}


def json_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def fit_fingerprint(step: Any, content_hash: str | Array) -> str:
    """Identifies what a preprocessing step learns from the samples with this `data_hash`."""
    content_hash = content_hash if isinstance(content_hash, str) else data_hash(content_hash)
    return json_hash([type(step).__name__, settings_of(step), content_hash])
