"""Checked samples, with their preprocessing and their hashes, each computed at most once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeGuard

import numpy as np
import xxhash

from widelimit._util.checks import Array, of_one_shape, samples
from widelimit._util.equal_samples import contents
from widelimit._util.errors import WidelimitError
from widelimit._util.hashing import data_hash, json_hash
from widelimit._util.lazy import lazy_property
from widelimit._util.memory import Memory
from widelimit._util.ragged import Ragged
from widelimit._util.rows import SparseRows, dense, plain
from widelimit._util.saved import Saved
from widelimit.kernels.feature_form import FeatureForm


class Step(Protocol):
    """Preprocessing: one of scikit-learn's transformers, or an `OwnStep`."""

    def fit(self, X: Any, /) -> Self: ...

    def transform(self, X: Any, /) -> Any: ...


class OwnStep(Saved):
    """Widelimit's preprocessing. Its fitted state is plain data, so a store can keep it."""

    fingerprint_: str  # of the settings and the samples that it learned from
    get_params: Callable[..., dict[str, Any]]

    def _check_samples(self, x: Array) -> None:
        of_one_shape("X", x, type(self).__name__)

    def _fit_bytes(self, x: Array) -> int:
        return 0

    def _fit_checked(self, x: Array, content_hash: str) -> Self:
        raise NotImplementedError

    def _transform_checked(self, x: Array) -> Array:
        raise NotImplementedError

    @property
    def _settings(self) -> dict[str, float]:
        return {name: float(value) for name, value in self.get_params().items()}

    def _fingerprint_for(self, content_hash: str) -> str:
        """Equal fits get equal fingerprints, though their last bits differ between machines."""
        return json_hash([type(self).__name__, self._settings, content_hash])


@dataclass(eq=False)
class Samples:
    raw: Array
    step: Step | None = None  # fitted
    singly: bool = False  # whether the step gets one sample at a time

    def __len__(self) -> int:
        return len(self.raw)

    def through(self, step: Step | None) -> "Samples":
        if step is self.step:
            return self
        other = Samples(self.raw, step)
        vars(other).update({name: vars(self)[name] for name in vars(self).keys() & {"hash", "row_hashes"}})
        return other

    def keep_equal_samples_equal(self) -> None:
        """A matrix product rounds a row by its place among the others. A row that is alone has no such place."""
        if not self.singly:
            self.singly = True
            vars(self).pop("preprocessed", None)

    @lazy_property
    def hash(self) -> str:
        return data_hash(self.raw)

    @lazy_property
    def row_hashes(self) -> Array:
        return _row_hashes(self.raw)

    @property
    def numbers(self) -> Array:
        """Equal samples get the same one, in the order in which they first appear."""
        seen: dict[bytes, int] = {}
        return np.fromiter((seen.setdefault(key, len(seen)) for key in self.row_hashes.tolist()), np.int32, len(self))

    def same_as(self, other: "Samples") -> bool:
        return self is other or (self.raw.shape == other.raw.shape and self.hash == other.hash)

    @lazy_property
    def step_identity(self) -> dict[str, object] | None:
        """What a store records of the step. Its exact bits count, in case the stored fit had to be replaced."""
        if (step := self.step) is None:
            return None
        assert isinstance(step, OwnStep)
        state = (value for _, value in sorted(vars(step).items()) if np.ndim(value))
        bits = json_hash([data_hash(value) for value in state if np.asarray(value).dtype == float])
        return {"type": type(step).__name__, "settings": step._settings, "fit": step.fingerprint_, "bits": bits}

    def transform(self, x: Array) -> Array:
        """Any checked samples, preprocessed as these are."""
        if (step := self.step) is None:
            return x
        if self.singly and len(x) > 1 and not isinstance(x, Ragged) and isinstance(self.example, np.ndarray):
            rows = (self.transform(x[at : at + 1])[0] for at in range(len(x)))
            return np.fromiter(rows, np.dtype((np.float64, self.example.shape[1:])), len(x))
        given = as_step_takes(step, x)
        result = step._transform_checked(given) if is_unaltered(step) else step.transform(given)
        return samples("The preprocessing's result", result)

    @lazy_property
    def preprocessed(self) -> Array:
        return self.transform(self.raw)

    @lazy_property
    def example(self) -> Array:
        return self.transform(self.raw[:1])

    @property
    def for_checks(self) -> Array:
        """As much of what the kernel will get as it takes to judge it. A step treats samples of one shape alike."""
        return self.raw if self.step is None else self.preprocessed if isinstance(self.raw, Ragged) else self.example

    def part(self, rows: slice | Array) -> Array:
        """These rows, preprocessed, without the work or the memory of the others."""
        return self.preprocessed[rows] if "preprocessed" in vars(self) else self.transform(self.raw[rows])

    def feature_blocks(self, form: FeatureForm) -> list[slice]:
        return form.map._column_blocks(self.example.shape[1:])

    @property
    def preprocessed_bytes(self) -> int:
        if self.step is None:
            return 0
        if isinstance(self.raw, Ragged):
            return 8 * self.raw.size + self.raw.nbytes * self.raw.has_edges
        if not (isinstance(self.raw, SparseRows) and _keeps_sparse(self.step)):
            return 8 * self.raw.size
        return 2 * self.raw.nbytes if isinstance(self.example, SparseRows) else 8 * len(self) * self.example.size


def is_unaltered(step: object) -> TypeGuard[OwnStep]:
    """Whether its unchecked methods will do. A user's subclass may have replaced the public ones."""
    return isinstance(step, OwnStep) and type(step).__module__.partition(".")[0] == "widelimit"


def as_step_takes(step: Step, x: Array, memory: Memory = None) -> Any:
    if isinstance(x, Ragged):
        if not isinstance(step, OwnStep):
            return list(x.plain)
        step._check_samples(x)
    return plain(x) if isinstance(x, SparseRows) and _keeps_sparse(step) else dense(x, type(step).__name__, memory)


def _keeps_sparse(step: Step) -> bool:
    from sklearn.utils import get_tags

    return not isinstance(step, OwnStep) and hasattr(step, "__sklearn_tags__") and get_tags(step).input_tags.sparse


def _row_hashes(x: Array) -> Array:
    return np.fromiter(map(xxhash.xxh3_128_digest, contents(x)), "S16", len(x))


def check_unchanged(x: Array, row_hashes: Array) -> None:
    """A store files work under the data as it was. Results for other data would poison it for good."""
    if not np.array_equal(_row_hashes(x), row_hashes):
        raise WidelimitError("The inputs were changed after this Gram was made. Make it again, or pass a copy.")
