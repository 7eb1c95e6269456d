"""Independent copies of one network, side by side in one batch. Values have the shape (n, *spatial, copies, width)."""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from widelimit._util.checks import Array, spans
from widelimit._util.memory import require
from widelimit._util.pytorch import Tensor, torch
from widelimit.empirical.twin_layers import apply_fixed, attended, fixed_module, merged
from widelimit.empirical.twin_maps import convolve, lowered, moved, patches
from widelimit.features.devices import BATCH_GROWTH, on_best_device
from widelimit.features.ensemble import Copies, WeightMatrix, check_finite
from widelimit.networks.activations import Activation, Relu
from widelimit.networks.containers import Container
from widelimit.networks.convolutions import Conv, ConvLocal, ConvTranspose
from widelimit.networks.layers import Attention, Dense, Embedding, Layer, LayerNorm, Positions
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


def _step(layer: Layer, weighted: Iterator[WeightMatrix], group: _Group) -> Step:
    match layer:
        case Dense() | Conv():
            return _affine(next(weighted), *group)
        case ConvTranspose():
            spread = partial(_by_copy, lambda x: moved(x, lowered(layer, x.shape[1:])))
            return _chain([spread, _affine(next(weighted), *group)])
        case ConvLocal():
            return partial(_local, layer, *_drawn(next(weighted), *group))
        case Attention():
            return partial(_attention, layer, [_affine(next(weighted), *group) for _ in layer._projections])
        case Embedding() | Positions():
            table = _drawn(next(weighted), *group)[0].movedim(-1, 0)  # a row for each token or position
            if isinstance(layer, Embedding):
                return lambda x: table[x[:, 0].long()]
            return lambda x: x + table.unflatten(0, x.shape[1:-2])
        case Container():
            paths = [_chain([_step(inner, weighted, group) for inner in path]) for path in layer._paths]
            # A Relu overwrites its input.
            return paths[0] if len(paths) == 1 else lambda x: merged(layer._how, [path(x.clone()) for path in paths])
        case Flatten():  # channel by channel, so that the last copy can be cut short
            return lambda x: x.movedim((-2, -1), (1, 2)).flatten(2)
        case Activation() | LayerNorm():  # they act on the last axis alone
            return Tensor.relu_ if isinstance(layer, Relu) else partial(apply_fixed, layer)
    return partial(_by_copy, lambda x: fixed_module(layer, x.ndim - 2)(x))


def _chain(steps: list[Step]) -> Step:
    return partial(reduce, lambda x, step: step(x), steps)


def _by_copy(step: Step, x: Tensor) -> Tensor:
    """The step takes each copy for a sample."""
    return step(x.movedim(-2, 1).flatten(0, 1)).unflatten(0, (len(x), -1)).movedim(1, -2)


def _drawn(spec: WeightMatrix, copies: Copies, numbers: range, device: str) -> list[Tensor]:
    return [torch.from_numpy(part).to(device) for part in copies.weights(spec, numbers)]


def _local(layer: ConvLocal, weight: Tensor, bias: Tensor, x: Tensor) -> Tensor:
    signal = lowered(layer, (*x.shape[1:-2], x.shape[-1]))
    weight, bias = (part.unflatten(1, signal.shape).movedim(0, len(signal.spatial)) for part in (weight, bias))
    inputs = patches(x, signal.windows).mT.flatten(-2)
    return torch.einsum("n...i,...oi->n...o", inputs, weight) + bias


def _attention(layer: Attention, projections: list[Step], x: Tensor) -> Tensor:
    keys, values = (step(x).flatten(1, -3).transpose(1, 2) for step in projections[:2])
    return projections[2](attended(layer, keys, values).transpose(1, 2).unflatten(1, x.shape[1:-2]))


def _affine(spec: WeightMatrix, copies: Copies, numbers: range, device: str) -> Step:
    layer, area = spec.layer, [window.size for window in spec.windows]
    weight, bias = _drawn(spec, copies, numbers, device)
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
