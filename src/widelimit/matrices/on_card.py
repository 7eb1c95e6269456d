"""Copies of a matrix's tiles on the GPU, where a solver's products run at the speed of its memory."""

from importlib import import_module
from typing import Any

import numpy as np

from widelimit._util import gpu
from widelimit._util.checks import Array
from widelimit.matrices.grid import Region

SMALLEST_BYTES = 500_000_000  # of a matrix; a smaller one is quick enough on the CPU
_SHARE_OF_CARD = 0.6


def _free_bytes(device: str) -> int:
    cuda = import_module("torch").cuda
    cuda.empty_cache()  # PyTorch may still hold an earlier matrix's memory
    return int(_SHARE_OF_CARD * cuda.mem_get_info(f"{device}:0")[0])


class CardTiles:
    """It takes tiles until its share of the card is full."""

    def __init__(self, device: str, symmetric: bool) -> None:
        self._torch, self._device, self._symmetric = import_module("torch"), device, symmetric
        self._room, self.tiles = _free_bytes(device), dict[Region, Any]()

    @classmethod
    def if_possible(cls, symmetric: bool) -> "CardTiles | None":
        def sample(device: str) -> Array:
            values = import_module("torch").from_numpy(np.random.default_rng(0).random((64, 64))).to(device)
            return (values.T @ values).cpu().numpy()

        return cls(str(gpu.torch_card()), symmetric) if gpu.agrees("a solver's products", sample, 1e-12) else None

    def offer(self, region: Region, tile: Array) -> None:
        if region.bytes <= self._room:
            self._room -= region.bytes
            try:
                self.tiles[region] = self._torch.tensor(tile, device=self._device)
            except self._torch.OutOfMemoryError:  # another process took the room
                self._room = 0

    def times(self, vectors: Array, rows: int) -> Array:
        """The product of the tiles that it holds."""
        right = self._torch.tensor(np.ascontiguousarray(vectors), device=self._device)
        result = right.new_zeros((rows, right.shape[1]))
        for region, tile in self.tiles.items():
            result[region.rows].addmm_(tile, right[region.columns])
            if self._symmetric and not region.triangular:
                result[region.columns].addmm_(tile.T, right[region.rows])
        return result.cpu().numpy()
