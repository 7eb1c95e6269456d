"""Tensors that share memory, as a weight and its `.data` do. Their copies do not."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from widelimit._util.errors import WidelimitError

# The modes that watch a module must not take these calls for the module's own.
unwatched = torch._C.DisableTorchFunction


class Aliases:
    """The memory of the caller's own tensors, which go by a name or by an id."""

    def __init__(self, tensors: Mapping[Any, Tensor]) -> None:
        self._by_storage: dict[int, dict[str | int, Tensor]] = defaultdict(dict)
        for key, value in tensors.items():
            if address := storage_address(value):
                self._by_storage[address][key] = value
        self._groups = {key: group for group in self._by_storage.values() for key in group}
        # PyTorch fixes the size of a storage that NumPy may share.
        self._exposed = {key: tensors[key] for key in self._groups if not tensors[key].untyped_storage().resizable()}

    def admit(self, value: Tensor) -> bool:
        """Whether a tensor from elsewhere, such as a helper object, is in this memory. If so it counts from now on."""
        if (group := self._by_storage.get(storage_address(value))) is None:
            return False
        group[id(value)], self._groups[id(value)] = value, group
        return True

    def check_write(self, key: str | int) -> None:
        group = self._groups.get(key, {})
        if len(sharing := [other for other in group if _overlap(group[key], group[other])]) > 1:
            raise _refusal(sharing[0])

    @contextmanager
    def guarding_against_numpy(self) -> Iterator[None]:
        """Its writes cannot be seen coming, so they are undone. That takes a copy, so only the first run is guarded."""
        exposed, self._exposed = self._exposed, {}
        with unwatched():
            before = {key: value.detach().clone() for key, value in exposed.items()}
        try:
            yield
        finally:
            with unwatched():
                written = [key for key, value in exposed.items() if not equal(value.detach(), before[key])]
                for key in written:
                    exposed[key].data.copy_(before[key])
        if written:
            raise _refusal(written[0])


def storage_address(value: Tensor) -> int:
    try:
        return value.untyped_storage().data_ptr()
    except RuntimeError:  # a sparse tensor has none, nor has one inside torch.func
        return 0


def same_view(view: Tensor, base: Tensor, other: Tensor) -> Tensor:
    """What `view` is of `base`, of `other`."""
    with unwatched():
        order, layout = base.dim_order(), (view.shape, view.stride(), view.storage_offset() - base.storage_offset())
    return other.permute(order).contiguous().as_strided(*layout)


def equal(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a, b) or (a.shape == b.shape and torch.allclose(a, b, rtol=0, atol=0, equal_nan=True))


def _overlap(a: Tensor, b: Tensor) -> bool:
    def end(x: Tensor) -> int:
        last = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
        return x.data_ptr() + (last + 1) * x.element_size()

    return a.data_ptr() < end(b) and b.data_ptr() < end(a)


def _refusal(key: str | int) -> WidelimitError:
    return WidelimitError(
        f"The module writes to memory that {repr(key) if isinstance(key, str) else 'one of its tensors'} shares with "
        "another tensor or array, such as a kept .data or detach(). Keep the tensor itself instead, or a clone()."
    )
