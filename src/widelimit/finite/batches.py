"""A module's inputs: an array or a tensor, or tuples and dicts of them, with the samples on the first axis."""

import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from widelimit.core.checks import Array, real_array
from widelimit.core.errors import WidelimitError


def _mapped(change: Callable[[Any], Any], x: Any) -> Any:
    """Lists count as arrays. Options such as None, flags and text stay as they are."""
    if isinstance(x, Mapping):
        return {key: _mapped(change, value) for key, value in x.items()}
    if isinstance(x, tuple):
        parts = [_mapped(change, part) for part in x]
        return type(x)(*parts) if hasattr(x, "_fields") else tuple(parts)
    return x if x is None or isinstance(x, str | numbers.Number) else change(x)


@dataclass(frozen=True)
class Batch:
    form: Any  # the inputs, with `...` in place of each array
    arrays: list[Array | Tensor]
    floats: tuple[int, ...] = ()  # the arrays of integers that take the module's dtype too

    @classmethod
    def of(cls, name: str, x: Any) -> Self:
        arrays: list[Array | Tensor] = []

        def take(part: Any) -> Any:
            if isinstance(part, list) and part and isinstance(part[0], Tensor):
                raise WidelimitError(f"{name} is a list of tensors. Stack samples, or pass several inputs as a tuple.")
            arrays.append(part.detach() if isinstance(part, Tensor) else real_array(name, part))
            return ...

        form = _mapped(take, x)
        counts = {len(array) if array.ndim else 0 for array in arrays}
        if len(counts) != 1 or 0 in counts:
            raise WidelimitError(
                f"{name} must hold arrays with the same number of samples, at least one, on their first axis. Its "
                f"shapes are {[tuple(array.shape) for array in arrays]}."
            )
        return cls(form, arrays)

    def __len__(self) -> int:
        return len(self.arrays[0])

    @property
    def integers(self) -> list[int]:
        return [at for at, array in enumerate(self.arrays) if "float" not in str(array.dtype)]

    def tensors(self, rows: slice | list[int], like: Tensor) -> list[Tensor]:
        """Copies, since a module may change its input in place."""
        parts = (array[rows] for array in self.arrays)
        copies = (part.clone() if isinstance(part, Tensor) else torch.from_numpy(np.array(part)) for part in parts)
        return [
            part.to(like if at in self.floats or part.is_floating_point() else like.device)
            for at, part in enumerate(copies)
        ]

    def filled(self, arrays: Iterable[Any]) -> Any:
        remaining = iter(arrays)
        return _mapped(lambda _: next(remaining), self.form)

    def part(self, rows: slice | list[int]) -> Any:
        """These samples, in the form in which the user gave them."""
        return self.filled(array[rows] for array in self.arrays)

    def copy(self) -> Self:
        return replace(self, arrays=[part.clone() if isinstance(part, Tensor) else part.copy() for part in self.arrays])

    def inputs(self, rows: slice | list[int], like: Tensor) -> Any:
        return self.filled(self.tensors(rows, like))
