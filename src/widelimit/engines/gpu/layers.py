"""The body of a plan as layers, for the backward pass. Each has whole tensors in the card's memory."""

import math
from dataclasses import dataclass, replace

import numpy as np

from widelimit.engines.compiled.body import Body, Placed
from widelimit.engines.compiled.stages import Pool, links, transposed
from widelimit.engines.gpu.segments import Lines, outputs
from widelimit.networks.geometry import Taps, Window
from widelimit.networks.plan import Affine, Resample, axis_maps


@dataclass
class Layer:
    """A convolution or a pool, or else the pixels' products, with the operations on single elements that follow."""

    gathers: Affine | Pool | None
    lines: list[Lines]
    operations: list[Placed]

    @property
    def elements(self) -> int:
        return math.prod(lines.size for lines in self.lines)

    @property
    def offsets(self) -> tuple[int, int]:
        """Of its first field and its first setting. The code counts from them, so repeated layers share it."""
        return (self.operations[0].fields, self.operations[0].settings) if self.operations and self.gathers else (0, 0)

    @property
    def returns(self) -> Affine | Pool | None:
        """The transpose of what it gathers, which takes the slopes back."""
        if isinstance(step := self.gathers, Affine):
            return replace(step, windows=transposed(step.windows or ()))
        return step and Resample(tuple(map(_transposed_pool, axis_maps(step))))


def _transposed_pool(pool: Window | Taps) -> Taps:
    (sources, weights), rows = links(pool), [list[tuple[int, float]]() for _ in range(pool.inputs)]
    for output, tap in np.argwhere(weights):
        rows[sources[output, tap]].append((output, weights[output, tap]))
    size = max(1, *map(len, rows))
    table = np.array([row + [(0, 0.0)] * (size - len(row)) for row in rows])
    return Taps.of(pool.outputs, table[..., 0].astype(int), table[..., 1])


def split_layers(body: Body) -> list[Layer]:
    layers, pool = list[Layer](), None
    for stage, planes, operations in zip(body.planes.stages, body.planes.displacements, body.operations, strict=True):
        layers.append(Layer(pool, list(map(Lines, (axis.inputs for axis in stage.axes), planes)), []))
        for placed in operations:
            if isinstance(step := placed.operation, Affine) and step.windows:
                layers.append(Layer(step, list(map(Lines, outputs(step.windows), planes)), []))
            layers[-1].operations.append(placed)
        pool = stage.end if isinstance(stage.end, Pool) else None
    return layers
