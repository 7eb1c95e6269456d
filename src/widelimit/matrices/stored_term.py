"""Entries of a kernel that is a sum, where the store already holds the first term's."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.progress import Advance
from widelimit.kernels.interface import OwnKernel, precision_of
from widelimit.matrices.grid import Grid, Region
from widelimit.matrices.on_disk import folder_for
from widelimit.matrices.source import Source
from widelimit.matrices.store import MatrixFolder


@dataclass(kw_only=True)
class _WithStoredTerm(Source):
    first_term: MatrixFolder

    def tile(self, region: Region, advance: Advance | None = None) -> Array:
        if (known := self._stored(region)) is None:
            return super().tile(region, advance)
        known += self._tile_of(self.kernel._terms[1], region, advance)
        return known

    def _stored(self, region: Region) -> Array | None:
        whole = next((tile for tile in self.first_term.grid if tile.contains(region)), None)
        if whole is None:
            return None
        # Into a buffer, since such a read does not announce a repair of a damaged tile.
        found = self.first_term.read(whole, part=False, buffer=np.empty(whole.bytes // 8, "<f8"))
        return found[0][region.within(whole)].copy() if found and found[1] <= precision_of(self.kernel) else None


def using_stored_term(source: Source, root: Path, grid: Grid) -> Source:
    """One of our kernels says that it is a sum by having two `_terms`."""
    if not (isinstance(source.kernel, OwnKernel) and hasattr(source.kernel, "_terms")):
        return source
    folder = folder_for(replace(source, kernel=source.kernel._terms[0]), root, grid)
    if not folder.path.exists():
        return source
    return _WithStoredTerm(source.kernel, source.x1, source.x2, source.step, first_term=folder)
