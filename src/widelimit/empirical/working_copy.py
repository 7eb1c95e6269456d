"""The tensors that a module runs on. It may change them, and the next run still starts from the same values."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from widelimit.empirical.aliases import Aliases, equal, unwatched

_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
# Writes through these leave a tensor's count of versions as it was.
_UNCOUNTED = (_SET_DATA, Tensor.data.__get__, Tensor.numpy, Tensor.__array__)  # type: ignore[attr-defined]
# Through these a module learns whether its inputs require a gradient.
_ASKING = (
    *(getattr(Tensor, name).__get__ for name in ("requires_grad", "grad_fn", "is_leaf")),
    *(torch.autograd.grad, torch.autograd.backward, Tensor.backward),
)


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
            self._aliases = Aliases({**own, **loose})
        self._versions: dict[str | int, int] = {}
        self.transformed = self._uncounted = self.asked_for_gradients = False

    def stand_in(self, value: Tensor) -> Tensor:
        """A copy of a loose tensor, or of any other that shares memory with the module's. Otherwise `value` itself."""
        if id(value) not in self.loose:
            if not self._aliases.admit(value):
                return value
            self._loose_originals[id(value)], self.loose[id(value)] = value, _copied(value)
            self._versions[id(value)] = self.loose[id(value)]._version
        return self.loose[id(value)]

    def notice(self, func: Any) -> None:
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
    return (a.dtype, a.device) == (b.dtype, b.device) and a.layout == b.layout == torch.strided and equal(a, b)
