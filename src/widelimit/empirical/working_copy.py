"""The tensors that a module runs on. It may change them, and the next run still starts from the same values."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor

from widelimit._util.errors import WidelimitError

_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
# Writes through these leave a tensor's count of versions as it was.
_UNCOUNTED = (_SET_DATA, Tensor.data.__get__, Tensor.numpy, Tensor.__array__)  # type: ignore[attr-defined]
# Through these a module learns whether its inputs require a gradient.
_ASKING = (
    *(getattr(Tensor, name).__get__ for name in ("requires_grad", "grad_fn", "is_leaf")),
    *(torch.autograd.grad, torch.autograd.backward, Tensor.backward),
)
# What a mode that watches a module is handed: any of PyTorch's functions, and its arguments.
TorchCall: TypeAlias = Callable[..., Any]
Args: TypeAlias = tuple[object, ...]
Kwargs: TypeAlias = dict[str, object]
_Key: TypeAlias = str | int  # a tensor's name, or else its id

# The modes that watch a module must not take these calls for the module's own.
unwatched = torch._C.DisableTorchFunction


class ChangesTensorsError(Exception):
    """The module writes to its tensors, which only plain autograd can follow."""


class WorkingCopy:
    def __init__(self, state: Mapping[str, Tensor], loose: dict[int, Tensor], own: Mapping[str, Tensor]) -> None:
        """`state` stands for the module's `own` parameters and buffers. `loose` is its other tensors, by id."""
        self.state = {name: _copied(value) for name, value in state.items()}
        self.loose = {key: _copied(value) for key, value in loose.items()}
        self._pairs: list[tuple[dict[Any, Tensor], Mapping[Any, Tensor]]] = [(self.state, state), (self.loose, loose)]
        self._loose_originals = loose
        with unwatched():
            self._aliases = _Aliases(dict([*own.items(), *loose.items()]))
        self._versions: dict[_Key, int] = {}
        self.transformed = self._uncounted = self.asked_for_gradients = False

    def stand_in(self, value: Tensor) -> Tensor:
        """A copy of a loose tensor, or of any other that shares memory with the module's. Otherwise `value` itself."""
        if id(value) not in self.loose:
            if not self._aliases.admit(value):
                return value
            self._loose_originals[id(value)], self.loose[id(value)] = value, _copied(value)
            self._versions[id(value)] = self.loose[id(value)]._version
        return self.loose[id(value)]

    def notice(self, func: TorchCall) -> None:
        """Before each of the module's calls to PyTorch."""
        self.asked_for_gradients |= func in _ASKING
        if func in _UNCOUNTED:
            self._uncounted = True
            if self.transformed and func == _SET_DATA:  # it would crash the process
                raise ChangesTensorsError

    @contextmanager
    def one_run(self, *, transformed: bool = False) -> Iterator[None]:
        """Afterwards, what was changed is copied again. `transformed` says that torch.func runs the module."""
        self.transformed, self._uncounted, self.asked_for_gradients = transformed, False, False
        before = self._versions = {key: value._version for copies, _ in self._pairs for key, value in copies.items()}
        try:
            with self._aliases.guarding_against_numpy():
                yield
        finally:
            changed = []
            for copies, originals in self._pairs:
                for key, value in copies.items():
                    if value._version != before[key] or (self._uncounted and not _same(value, originals[key])):
                        copies[key] = _copied(originals[key])  # a graph may still need the old one
                        changed.append(key)
        with unwatched():
            for key in changed:
                self._aliases.check_write(key)
        if changed and transformed:
            raise ChangesTensorsError


@torch.inference_mode(False)
def _copied(value: Tensor) -> Tensor:
    copy = value.detach().clone()
    return copy.requires_grad_() if value.requires_grad else copy


def _same(a: Tensor, b: Tensor) -> bool:
    return (a.dtype, a.device) == (b.dtype, b.device) and a.layout == b.layout == torch.strided and _equal(a, b)


class _Aliases:
    """The memory of the caller's own tensors. Some share it, as a weight and its `.data` do. Their copies do not."""

    def __init__(self, tensors: Mapping[_Key, Tensor]) -> None:
        self._by_storage: dict[int, dict[_Key, Tensor]] = defaultdict(dict)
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

    def check_write(self, key: _Key) -> None:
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
                written = [key for key, value in exposed.items() if not _equal(value.detach(), before[key])]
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


def _equal(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a, b) or (a.shape == b.shape and torch.allclose(a, b, rtol=0, atol=0, equal_nan=True))


def _overlap(a: Tensor, b: Tensor) -> bool:
    def end(x: Tensor) -> int:
        last = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
        return x.data_ptr() + (last + 1) * x.element_size()

    return a.data_ptr() < end(b) and b.data_ptr() < end(a)


def _refusal(key: _Key) -> WidelimitError:
    return WidelimitError(
        f"The module writes to memory that {repr(key) if isinstance(key, str) else 'one of its tensors'} shares with "
        "another tensor or array, such as a kept .data or detach(). Keep the tensor itself instead, or a clone()."
    )
