"""A kernel of its own: many small networks, each with its output scaled to unit length."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from functools import lru_cache

import numpy as np

from widelimit._util import gpu
from widelimit._util.checks import Array, spans
from widelimit._util.errors import ArchitectureError
from widelimit.features.base import NetworkFeatures
from widelimit.features.ensemble import Copies, check_finite, checked_draw, plain_copies
from widelimit.features.narrow.forward import compiles
from widelimit.features.narrow.running import run_compiled
from widelimit.networks.containers import leaves
from widelimit.networks.layers import Layer, Weighted

_COLUMNS_PER_BLOCK = 2048

_copies_of = lru_cache(16)(plain_copies)


@dataclass(frozen=True)
class SmallNetworks(NetworkFeatures):
    """The outputs of many independent, untrained copies of `net`, each scaled to unit length (Vinnichenko 2020).

    The columns go copy by copy, divided by √copies. A copy whose output is 0 gives zeros.

    Args:
        net: The network, such as `pyramid(7)` for images.
        n_features: The number of columns. The last copy is cut short if this is no multiple of its outputs. More
            features add copies, so a store extends its matrices.
        seed: Of the weights, which are never stored.

    Examples:
        >>> import widelimit as wl
        >>> kernel = wl.SmallNetworks(wl.Serial(wl.Dense(4)), 40)
        >>> kernel.transform([[1.0, 2.0]]).shape
        (1, 40)
        >>> kernel([[1.0, 2.0]], [[3.0, 6.0], [-1.0, -2.0]]).round(4)  # only the direction counts
        array([[ 1., -1.]])
    """

    net: Layer
    n_features: int
    _: KW_ONLY
    seed: int = 0

    def __post_init__(self) -> None:
        vars(self).update(checked_draw("SmallNetworks", self.net, self.n_features, self.seed))
        if not any(isinstance(layer, Weighted) for layer in leaves(self.net)):
            raise ArchitectureError("The network has no weights, so all its copies are equal. Add a Dense or Conv.")

    @property
    def _series(self) -> str:
        return replace(self, n_features=1).fingerprint

    def _copies(self, input_shape: tuple[int, ...]) -> Copies:
        return _copies_of(self.net, input_shape, self.seed)

    def _column_blocks(self, input_shape: tuple[int, ...]) -> list[slice]:
        each = self._copies(input_shape).columns_per_copy
        return list(spans(self.n_features, each * max(1, _COLUMNS_PER_BLOCK // each)))

    def _columns(self, x: Array, block: slice, memory: int) -> Array:
        copies = self._copies(x.shape[1:])
        each = copies.columns_per_copy
        numbers, length = range(block.start // each, -(-block.stop // each)), math.sqrt(each / self.n_features)

        def compute(x: Array, device: str) -> Array:
            columns = np.empty((len(x), block.stop - block.start), np.float32)

            def keep(rows: slice, group: range, outputs: Array) -> None:
                norms = np.sqrt(check_finite(np.einsum("...i,...i", outputs, outputs, dtype=np.float64)))[..., None]
                np.multiply(outputs, length / np.where(norms > 0, norms, 1), out=outputs, casting="same_kind")
                start = group.start * each - block.start  # the block may begin or end inside a copy
                inside = outputs.reshape(len(outputs), -1)[:, max(-start, 0) : columns.shape[1] - start]
                columns[rows, max(start, 0) :][:, : inside.shape[1]] = inside

            if device == "cpu" and compiles(copies):
                run_compiled(copies, numbers, x, memory, keep)
            else:
                keep(slice(None), numbers, run_in_pytorch(copies, numbers, memory, x, device))
            return columns

        if compiles(copies) and not gpu.torch_card():
            return compute(x, "cpu")
        from widelimit.features.copies import run_in_pytorch
        from widelimit.features.devices import on_best_device

        return on_best_device(copies, compute, x)
