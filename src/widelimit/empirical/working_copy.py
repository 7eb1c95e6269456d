"""The tensors that a module runs on. It may change them, and the next run still starts from the same values."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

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
_unwatched = torch._C.DisableTorchFunction


class ChangesTensorsError(Exception):
    """The module writes to its tensors, which only plain autograd can follow."""


class WorkingCopy(TorchFunctionMode):
    """As a mode, it reaches the loose tensors, and the parameters that are also kept in a list, a closure or a view."""

    def __init__(self, state: Mapping[str, Tensor], loose: dict[int, Tensor], own: Mapping[str, Tensor]) -> None:
        """`state` stands for the module's `own` parameters and buffers. `loose` is its other tensors, by id."""
        super().__init__()
        self.state = {name: _copied(value) for name, value in state.items()}
        self._loose = {key: _copied(value) for key, value in loose.items()}
        self._originals: dict[_Key, Tensor] = dict([*state.items(), *loose.items()])
        self._stand_ins: dict[int, Tensor] = {}
        self._versions: dict[_Key, int] = {}
        self.transformed = self._uncounted = self.asked_for_gradients = False
        # Some of the caller's tensors share memory, as a weight and its `.data` do. Their copies do not.
        self._by_storage: dict[int, dict[_Key, Tensor]] = defaultdict(dict)
        self._exposed: dict[_Key, Tensor] = {}
        callers: dict[_Key, Tensor] = dict([*own.items(), *loose.items()])
        with _unwatched():
            for key, value in callers.items():
                if address := storage_address(value):
                    self._by_storage[address][key] = value
                    if not value.untyped_storage().resizable():  # PyTorch fixes the size of one that NumPy may share
                        self._exposed[key] = value
        self._groups = {key: group for group in self._by_storage.values() for key in group}

    def substituting(self, stand_ins: dict[int, Tensor]) -> Self:
        """The mode for one call, with the stand-ins for the parameters and buffers, by id."""
        self._stand_ins = stand_ins
        return self

    def __torch_function__(
        self, func: TorchCall, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        self.asked_for_gradients |= func in _ASKING
        if func in _UNCOUNTED:
            self._uncounted = True
            if self.transformed and func == _SET_DATA:  # it would crash the process
                raise ChangesTensorsError
        return func(*map(self._swapped, args), **{key: self._swapped(value) for key, value in (kwargs or {}).items()})

    def _swapped(self, value: object) -> object:
        if type(value) is list or type(value) is tuple:
            return type(value)(map(self._swapped, value))
        if id(value) in self._stand_ins or not isinstance(value, Tensor):
            return self._stand_ins.get(id(value), value)
        with _unwatched():
            base = value._base if value.grad_fn else None
            if base is None or id(base) not in self._stand_ins or storage_address(base) != storage_address(value):
                return self._loose_copy(value)
            # A view such as a kept weight.T, which passes gradients on, becomes the same view of the stand-in.
            order, offset = base.dim_order(), value.storage_offset() - base.storage_offset()
            layout = value.shape, value.stride(), offset
        return self._stand_ins[id(base)].permute(order).contiguous().as_strided(*layout)

    def _loose_copy(self, value: Tensor) -> Tensor:
        """A tensor from elsewhere, such as a helper object, counts as loose if it shares memory with the module's."""
        if (key := id(value)) not in self._loose and (group := self._by_storage.get(storage_address(value))):
            group[key] = self._originals[key] = value
            self._groups[key], self._loose[key] = group, _copied(value)
            self._versions[key] = self._loose[key]._version
        return self._loose.get(key, value)

    @contextmanager
    def one_run(self, *, transformed: bool = False) -> Iterator[None]:
        """Afterwards, what was changed is copied again. `transformed` says that torch.func runs the module."""
        self.transformed, self._uncounted, self.asked_for_gradients = transformed, False, False
        both: list[dict[Any, Tensor]] = [self.state, self._loose]
        before = self._versions = {key: value._version for copies in both for key, value in copies.items()}
        exposed, self._exposed = self._exposed, {}  # the guard takes a copy, so only the first run has it
        try:
            with _guarded_against_numpy(exposed):
                yield
        finally:
            changed = []
            for copies in both:
                for key, value in copies.items():
                    if value._version != before[key] or (self._uncounted and not _same(value, self._originals[key])):
                        copies[key] = _copied(self._originals[key])  # a graph may still need the old one
                        changed.append(key)
        with _unwatched():
            for key in changed:
                group = self._groups.get(key, {})
                if len(sharing := [other for other in group if _overlap(group[key], group[other])]) > 1:
                    raise _refusal(sharing[0])
        if changed and transformed:
            raise ChangesTensorsError


@torch.inference_mode(False)
def _copied(value: Tensor) -> Tensor:
    copy = value.detach().clone()
    return copy.requires_grad_() if value.requires_grad else copy


def _same(a: Tensor, b: Tensor) -> bool:
    return (a.dtype, a.device) == (b.dtype, b.device) and a.layout == b.layout == torch.strided and _equal(a, b)


@contextmanager
def _guarded_against_numpy(exposed: Mapping[_Key, Tensor]) -> Iterator[None]:
    """Its writes cannot be seen coming, so they are undone."""
    with _unwatched():
        before = {key: value.detach().clone() for key, value in exposed.items()}
    try:
        yield
    finally:
        with _unwatched():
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
