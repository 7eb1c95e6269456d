"""Repeating a vectorized pass on other samples, from a list of its operations.

A pass is quickest when it fits the cache, but the Python of the module and of torch.func then takes much of its time.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from widelimit._util.threads import run_all, thread_count
from widelimit.empirical.arithmetic import row_products
from widelimit.empirical.working_copy import Args, Kwargs, TorchCall

_Result = TypeVar("_Result")
_LEAST_PASSES = 4  # recording slows the first one down
_QUICKER: dict[TorchCall, TorchCall] = {torch.ops.aten.mm.default: lambda a, b: row_products(a, b.T)}


def replayed(
    run: Callable[[list[Tensor]], _Result],
    inputs_at: Callable[[slice], list[Tensor]],
    write: Callable[[slice, _Result], None],
    passes: list[slice],
    *,
    in_pairs: bool,
) -> list[slice]:
    """Write the results of the passes, and return those that are left for `run` itself.

    `run` must use its inputs only under vmap, which lets no Python branch on them.
    """
    if len(passes) < _LEAST_PASSES:
        return passes
    recording, done = _Recording(inputs := inputs_at(passes[0])), set()
    with recording, _Escapes(recording):
        result = recording.finished(run(inputs))
    write(passes[0], result)
    del inputs, result

    def repeat(at: slice) -> None:
        if _layout(inputs := inputs_at(at)) == recording.layout:
            write(at, cast(_Result, recording.repeated(inputs)))
            done.add(at.start)

    if recording.complete:
        with suppress(Exception):  # `run` meets it again, and words it
            _for_each(repeat, passes[1:], in_pairs=in_pairs and len(passes) >= 2 * _LEAST_PASSES)
    return [at for at in passes[1:] if at.start not in done]


def _for_each(work: Callable[[slice], None], passes: list[slice], *, in_pairs: bool) -> None:
    """Two passes with half of the threads each wait less: for each other's Python, page faults and small steps."""
    threads = torch.get_num_threads()
    if not (in_pairs and threads % 2 == 0 and thread_count() > 1 and torch.backends.openmp.is_available()):
        for at in passes:
            work(at)
        return

    def on_half(at: slice) -> None:
        if torch.get_num_threads() != threads // 2:
            torch.set_num_threads(threads // 2)
        work(at)

    try:
        run_all(on_half, passes, threads=2)
    finally:
        torch.set_num_threads(threads)  # each thread has its own count, but new ones start from the last that was set


def _layout(inputs: list[Tensor]) -> object:
    return [(part.shape, part.stride()) for part in inputs]


@dataclass(frozen=True)
class _Slot:
    """Stands for a tensor that the pass was given, or made."""

    number: int


class _Step(NamedTuple):
    func: TorchCall
    args: Args
    kwargs: Kwargs
    results: list[int]
    last_uses: list[int]


class _Recording(TorchDispatchMode):
    """It sees the operations that are left after vmap and autograd. A tensor with no slot is a constant."""

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self._slots = WeakIdKeyDictionary()  # weak, so that the pass takes no more memory
        self._steps: list[_Step] = []
        self._last_steps: list[int] = []  # by slot
        self._inputs = list(map(self._new_slot, inputs))
        self._result: object = None
        self.layout, self.complete = _layout(inputs), True

    def _new_slot(self, value: Tensor) -> int:
        slot = self._slots[value] = _Slot(len(self._last_steps))
        self._last_steps.append(len(self._steps))
        return slot.number

    def _marked(self, value: object) -> object:
        if isinstance(value, Tensor) and (slot := self._slots.get(value)):
            self._last_steps[slot.number] = len(self._steps)
            return slot
        return value

    def __torch_dispatch__(self, func: Any, types: object, args: Args = (), kwargs: Kwargs | None = None) -> object:
        self.complete &= func is not torch.ops.aten.lift_fresh.default  # values from Python or NumPy
        marked = _mapped(self._marked, args), _mapped(self._marked, kwargs or {})
        result = func(*args, **(kwargs or {}))
        self._steps.append(_Step(_QUICKER.get(func, func), *marked, list(map(self._new_slot, _tensors(result))), []))
        return result

    def finished(self, result: _Result) -> _Result:
        self._result = tree_map_only(Tensor, self._marked, result)
        for number, step in enumerate(self._last_steps):
            if step < len(self._steps):
                self._steps[step].last_uses.append(number)
        return result

    def repeated(self, inputs: list[Tensor]) -> object:
        values = dict(zip(self._inputs, inputs, strict=True))

        def filled(value: object) -> object:
            return values[value.number] if type(value) is _Slot else value

        with torch.no_grad(), torch.autocast("cpu", enabled=False):  # any casts are among the steps
            for func, args, kwargs, results, last_uses in self._steps:
                made = _tensors(func(*_mapped(filled, args), **_mapped(filled, kwargs)))
                values.update(zip(results, made, strict=True))
                for number in last_uses:
                    del values[number]
        return tree_map_only(_Slot, filled, self._result)


class _Escapes(TorchFunctionMode):
    """An autograd.Function with its own rule for vmap gets at the samples, and may compute outside PyTorch."""

    def __init__(self, recording: _Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(
        self, func: TorchCall, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        self._recording.complete &= not isinstance(func, HigherOrderOperator)
        return func(*args, **(kwargs or {}))


def _mapped(change: Callable[[object], object], value: Any) -> Any:
    """PyTorch's tree_map would take longer than most steps."""
    if isinstance(value, list | tuple):
        return [_mapped(change, part) for part in value]
    return {key: _mapped(change, part) for key, part in value.items()} if type(value) is dict else change(value)


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _tensors(part)
