"""Independent copies of one network, side by side in one batch. Values have the shape (n, *spatial, copies, width)."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from widelimit._util.checks import Array, spans
from widelimit._util.memory import require
from widelimit._util.pytorch import Tensor, torch
from widelimit.empirical.twin_layers import apply_fixed
from widelimit.empirical.twin_maps import convolve
from widelimit.features.devices import BATCH_GROWTH, on_best_device
from widelimit.features.ensemble import Copies, Weighted, check_finite
from widelimit.networks.activations import Activation, Relu
from widelimit.networks.containers import Container, Residual
from widelimit.networks.convolutions import Conv
from widelimit.networks.layers import Dense, Layer, LayerNorm
from widelimit.networks.pools import Flatten

_VALUES_PER_BATCH = 1 << 19  # of the largest layer, which then stays in cache
_WEIGHTS_PER_BATCH = 1 << 21
_LIVE_TENSORS = 8

Step = Callable[[Tensor], Tensor]


class _Group(NamedTuple):
    copies: Copies
    numbers: range
    device: str


def run_copies(copies: Copies, x: Array, numbers: range, memory: int) -> Array:
    """The copies' outputs side by side, as (n, copies × columns), in float32."""
    return check_finite(on_best_device(copies, partial(run_in_pytorch, copies, numbers, memory), x)).reshape(len(x), -1)


def run_in_pytorch(copies: Copies, numbers: range, memory: int, x: Array, device: str) -> Array:
    """As (n, copies, columns)."""
    least = 4 * (_LIVE_TENSORS * copies.largest_values + 4 * copies.parameters)
    require(
        least, memory, "One copy of the network", "That is its share of the memory. Allow more, or a smaller width."
    )
    most = memory // least
    values = max(1, min(_VALUES_PER_BATCH * BATCH_GROWTH.get(device, 1) // copies.largest_values, most))
    # Grouped convolutions are slower than plain ones, so copies only fill what the samples leave of a batch.
    together = max(1, min(values // len(x), _WEIGHTS_PER_BATCH // copies.parameters, len(numbers)))
    result = np.empty((len(x), len(numbers), copies.columns_per_copy), np.float32)
    with np.errstate(over="ignore"):
        inputs = torch.from_numpy(np.array(x, np.float32, order="C"))[..., None, :].to(device)
    for group in spans(len(numbers), together):
        network = _step(copies.body, iter(copies.weighted), _Group(copies, numbers[group], device))
        for rows in spans(len(x), values // together):
            result[rows, group] = network(inputs[rows]).cpu().numpy()
    return result


def _step(layer: Layer, weighted: Iterator[Weighted], group: _Group) -> Step:
    if isinstance(layer, Dense | Conv):
        return _affine(next(weighted), *group)
    if isinstance(layer, Container):
        steps = [_step(inner, weighted, group) for inner in layer.layers]

        def chain(x: Tensor) -> Tensor:
            for step in steps:
                x = step(x)
            return x

        return (lambda x: chain(x.clone()) + x) if isinstance(layer, Residual) else chain
    if isinstance(layer, Flatten):  # channel by channel, so that the last copy can be cut short
        return lambda x: x.movedim((-2, -1), (1, 2)).flatten(2)
    if isinstance(layer, Activation | LayerNorm):  # they act on the last axis alone
        return Tensor.relu_ if isinstance(layer, Relu) else partial(apply_fixed, layer)
    return lambda x: apply_fixed(layer, x.movedim(-2, 1).flatten(0, 1)).unflatten(0, (len(x), -1)).movedim(1, -2)


def _affine(spec: Weighted, copies: Copies, numbers: range, device: str) -> Step:
    layer, area = spec.layer, [window.size for window in spec.windows]
    weight, bias = (torch.from_numpy(part).to(device) for part in copies.weights(spec, numbers))
    drawn = weight.shape[1]
    filters = weight.reshape(len(numbers) * drawn, *area, spec.channels).movedim(-1, 1)

    def apply(x: Tensor) -> Tensor:
        if spec.windows:  # the input is one copy, shared by all
            h = convolve(x.flatten(-2), filters, spec.windows, x.shape[-2]).unflatten(-1, (len(numbers), drawn))
        else:
            h = torch.einsum("...gi,goi->...go", x, weight)
        h = h.add_(bias) if layer.b_std else h
        return torch.cat([h, -h], -1) if spec.paired else h

    return apply
