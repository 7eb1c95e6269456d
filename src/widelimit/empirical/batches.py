"""A module's inputs: an array or a tensor, or tuples and dicts of them, with the samples on the first axis.

Graphs, and samples of unequal size, reach the module as a list.
"""

import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from widelimit._util.checks import Array, real_array
from widelimit._util.errors import WidelimitError
from widelimit._util.ragged import Graph, Ragged, as_ragged_if_needed

ModuleInputs: TypeAlias = ArrayLike | Tensor | Sequence[object] | Mapping[str, object]
Part: TypeAlias = Array | Tensor  # a `Ragged` passes for an array
_Part = TypeVar("_Part", bound=Part)

SEVERAL_INPUTS = "A tuple, or a list of tensors, is read as several inputs. If its parts are samples, stack them."


def _is_collated(x: object) -> bool:
    """A DataLoader makes a list of a tuple."""
    return isinstance(x, list) and any(
        isinstance(part, Mapping) or (isinstance(part, Tensor) and part.ndim) for part in x
    )


def _mapped(change: Callable[[Any], object], x: Any) -> Any:
    """Lists of numbers count as arrays. Options such as None, flags and text stay as they are."""
    if isinstance(x, Mapping):
        return {key: _mapped(change, value) for key, value in x.items()}
    if isinstance(x, tuple) or _is_collated(x):
        parts = [_mapped(change, part) for part in x]
        return type(x)(*parts) if hasattr(x, "_fields") else tuple(parts)
    return x if x is None or isinstance(x, str | numbers.Number) else change(x)


def _dtype(part: Any) -> str:
    if not isinstance(part, Ragged):
        return str(part.dtype)
    return "float" if part.has_edges else str(np.result_type(*{one.dtype for one in part.items}))


@dataclass(frozen=True)
class Batch:
    form: object  # the inputs, with `...` in place of each array
    arrays: list[Part]
    floats: tuple[int, ...] = ()  # the arrays of integers that take the module's dtype too
    differentiable: tuple[int, ...] = ()  # the arrays that require a gradient, if they are floats

    @classmethod
    def of(cls, name: str, x: object) -> Self:
        arrays: list[Any] = []

        def take(part: ArrayLike | Tensor) -> EllipsisType:
            given = as_ragged_if_needed(name, part)
            arrays.append(given if isinstance(given, Tensor | Ragged) else real_array(name, given))
            return ...

        form = _mapped(take, x)
        counts = {len(array) if array.ndim else 0 for array in arrays}
        if len(counts) != 1 or 0 in counts:
            hint = f" {SEVERAL_INPUTS}" if isinstance(form, tuple) else ""
            raise WidelimitError(
                f"{name} must hold arrays with the same number of samples, at least one, on their first axis. Its "
                f"shapes are {[tuple(array.shape) for array in arrays]}.{hint}"
            )
        flagged = tuple(at for at, array in enumerate(arrays) if isinstance(array, Tensor) and array.requires_grad)
        return cls(form, [x.detach() if isinstance(x, Tensor) else x for x in arrays], differentiable=flagged)

    def __len__(self) -> int:
        return len(self.arrays[0])

    @property
    def outline(self) -> list[object]:
        """All but the values of a sample."""
        return [self.form, *((tuple(array.shape[1:]), _dtype(array)) for array in self.arrays)]

    @property
    def integers(self) -> list[int]:
        return [at for at, array in enumerate(self.arrays) if "float" not in _dtype(array)]

    @property
    def suits_vmap(self) -> bool:
        return not (self.differentiable or any(isinstance(array, Ragged) for array in self.arrays))

    def tensors(self, rows: slice | list[int], like: Tensor) -> list[Tensor]:
        """Copies, since a module may change its input in place."""

        def converted(at: int, part: Any) -> Any:
            if isinstance(part, Ragged):
                return [one if isinstance(one, Graph) else converted(at, one) for one in part.items]
            copy = part.clone() if isinstance(part, Tensor) else torch.from_numpy(np.array(part))
            return copy.to(like if at in self.floats or copy.is_floating_point() else like.device)

        return self._flagged(converted(at, array[rows]) for at, array in enumerate(self.arrays))

    def _flagged(self, parts: Iterable[_Part]) -> list[_Part]:
        flagged = list(parts)
        for at in self.differentiable:
            if isinstance(x := flagged[at], Tensor) and x.is_floating_point():
                x.requires_grad_()
        return flagged

    def filled(self, arrays: Iterable[Part]) -> ModuleInputs:
        remaining = iter(arrays)
        return _mapped(lambda _: next(remaining), self.form)

    def part(self, rows: slice | list[int]) -> ModuleInputs:
        """These samples, in the form in which the user gave them."""
        return self.filled(self._flagged(array[rows] for array in self.arrays))

    def only(self, row: int) -> Self:
        return replace(self, arrays=[array[row : row + 1] for array in self.arrays])

    def copy(self) -> Self:
        return replace(self, arrays=[part.clone() if isinstance(part, Tensor) else part.copy() for part in self.arrays])

    def inputs(self, rows: slice | list[int], like: Tensor) -> ModuleInputs:
        return self.filled(self.tensors(rows, like))
