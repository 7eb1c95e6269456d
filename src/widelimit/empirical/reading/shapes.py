"""Reading what rearranges, picks or averages entries."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from widelimit.empirical.reading.calls import Call, Reader
from widelimit.empirical.reading.flows import Flow
from widelimit.empirical.reading.values import Value, renumbered
from widelimit.empirical.reading.windows import TAKES_MAXIMUM, first_of, setting
from widelimit.networks.pools import AvgPool, Flatten, GlobalAvgPool, GlobalSumPool, Select, SumPool

_REARRANGING = (
    *("view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "clone"),
    *("permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "t", "numpy_T", "mT", "alias", "expand"),
    *("channel_shuffle", "flip", "roll", "view_as", "reshape_as"),
)
_PICKING = ("select", "slice", "narrow", "index", "index_select", "chunk", "split", "split_with_sizes", "unbind")


def _rearranged(call: Call, x: Value, *_: object) -> Value:
    if call.result.numel() != x.places.numel() or (x.flow.before and not call.result.dtype.is_floating_point):
        call.refuse("repeats the values or reads their bits, which no layer does.")
    return replace(x, places=call.on_places(x.places.contiguous()))


def _converted(call: Call, x: Value, *_: object) -> Value:
    if not (call.result.dtype.is_floating_point or (call.result.dtype == torch.long and not x.flow.before)):
        call.refuse("turns the values into whole numbers, which no layer does.")
    return x


def _picked(call: Call, x: Value, *settings: Any) -> Value | list[Value]:
    picks = call.on_places(x.places)
    bounds = [*settings[1:3], 0] if call.name in ("select", "slice") else [0, 0]
    from_end = [(bound or 0) < 0 for bound in bounds[:2]]
    if isinstance(picks, Tensor):
        return part(call, x, picks, *from_end)
    return [part(call, x, one, *from_end) for one in picks]


def part(call: Call, x: Value, picks: Tensor, starts_from_end: bool, stops_from_end: bool) -> Value:
    """An index that counts from the end stays one, for samples of other sizes."""
    kept = [at.unique().tolist() for at in x.coordinates(picks)]
    if not math.prod(map(len, kept)) == picks.numel() == len(picks.unique()) or len(kept[0]) != x.samples:
        call.refuse("picks something other than the same positions and channels of each sample, which no layer does.")
    flow, index = _narrowed(call, x.flow, kept[-1]), list[int | slice]()
    for length, chosen in zip(x.spatial, kept[1:-1], strict=True):
        start, step = chosen[0] - length * starts_from_end, chosen[1] - chosen[0] if chosen[1:] else 1
        if chosen != list(range(chosen[0], chosen[-1] + 1, step)):
            call.refuse("picks positions that are not evenly spaced, which no layer does.")
        if len(chosen) == length:
            index.append(slice(None))
        elif len(chosen) == 1 and picks.ndim < x.places.ndim:
            index.append(start)
        else:
            stop = None if chosen[-1] + step >= length else chosen[-1] + 1 - length * stops_from_end
            index.append(slice(start or None, stop, step if step > 1 else None))
    return Value(flow.then(Select(*index)) if any(one != slice(None) for one in index) else flow, renumbered(picks))


def _narrowed(call: Call, flow: Flow, channels: list[int]) -> Flow:
    if len(channels) == flow.signal.channels:
        return flow
    if not flow.own_rows:
        if not flow.before or flow.how or isinstance(flow.layer, Flatten):
            call.refuse("picks some of the channels of the input, a join or a flattened value, which no layer does.")
        return _narrowed(call, flow.before, channels).then(flow.layer)
    assert flow.before
    narrower = replace(flow.layer, width=len(channels))  # type: ignore[call-arg]
    return flow.before.weighed(narrower, [flow.own_rows[channel] for channel in channels])


def _reduced(call: Call, x: Value, dims: Any = None, keeps_dims: Any = False, *_: object) -> Value:
    dims = [dims] if isinstance(dims, int) else dims
    axes = x.axes_along(dims) if isinstance(dims, list) and dims else None
    if axes is None or axes & {0, len(x.spatial) + 1}:
        call.refuse("reduces over something other than whole axes of positions, which no layer does.")
    if "max" in call.name and axes:
        call.change(TAKES_MAXIMUM, "it takes the mean")
    sizes, flow = [length if axis in axes else 1 for axis, length in enumerate(x.spatial, 1)], x.flow
    if x.spatial and tuple(sizes) == x.spatial and (axes or len(dims) >= len(sizes)):
        flow = flow.then(GlobalSumPool() if call.name == "sum" else GlobalAvgPool())
    elif axes:
        flow = flow.then((SumPool if call.name == "sum" else AvgPool)(setting(sizes)))
        flow = flow if keeps_dims else flow.then(Select(*(0 if size > 1 else slice(None) for size in sizes)))
    return Value(flow, renumbered(x.places.amin(dims)).reshape(first_of(call.result).shape))


def _item(call: Call, results: Value | list[Value], number: int) -> Value:
    if isinstance(results, Value) and number:
        call.refuse("uses a second result, such as the places of the maxima, which no layer has.")
    return results if isinstance(results, Value) else results[number]


READERS: dict[str, Reader] = {
    **dict.fromkeys(_REARRANGING, _rearranged),
    **dict.fromkeys(_PICKING, _picked),
    **dict.fromkeys(("to", "_to_copy", "type_as"), _converted),
    **dict.fromkeys(("mean", "sum", "amax", "max"), _reduced),
    "getitem": _item,
}
