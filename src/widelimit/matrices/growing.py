"""A stored matrix that is a mean over features. More features are added to its tiles, and none is kept."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.errors import ResourceError
from widelimit._util.progress import Advance, Progress, forwarding, tracked
from widelimit.matrices.base import Gram
from widelimit.matrices.feature_source import FeatureSource
from widelimit.matrices.feature_table import FeatureTable, Recipe
from widelimit.matrices.grid import Region
from widelimit.matrices.on_disk import OnDisk
from widelimit.matrices.source import Source
from widelimit.matrices.store import MatrixFolder
from widelimit.matrices.tiled import TiledGram

_MOST_DAMAGES = 3  # of one tile
_MOST_ROWS_IN_FLOAT64 = 2000  # of a test matrix, whose products then still cost less than the features
_ENTRIES_PER_FEATURE = 10_000  # that take about as long as computing it, for the progress reports


class Means(OnDisk):
    """Each tile says over how many features it is the mean, so a crash leaves nothing half added."""

    def __init__(self, source: Source, folder: MatrixFolder, readers: int, step: int) -> None:
        """`step` features of all samples fit in memory."""
        form, room = source.kernel._feature_form, source.working_bytes // 2
        assert form
        self.recipes = [Recipe(form.map, side, None, room, room) for side in source.sides]
        self.features, self.kernel, self.step = self.recipes[0].shape[1], source.kernel.fingerprint, step
        self._damages: Counter[Region] = Counter()
        super().__init__(source, folder.over(self.features), readers)

    def tile(self, region: Region, advance: Advance | None = None) -> Array:
        # It may also have been damaged on the way, or taken by another process.
        while (values := self._read(self._folder, region)) is None:
            _Pass([self]).run(None)
        if advance:
            advance(region.entries)
        return values

    def _read(self, folder: MatrixFolder, region: Region) -> Array | None:
        existed = folder.has(region)
        if stored := folder.read(region, part=False):
            return stored[0]
        if existed and folder.has(region):
            folder.drop(region)
            self._damages[region] += 1
            if self._damages[region] > _MOST_DAMAGES:
                raise ResourceError(
                    f"The tiles in {folder.path} do not read back as they were written. Check the disk."
                )
        return None

    def unfinished(self) -> dict[Region, int]:
        """With the features that each has. A tile that has too many is left for the kernel that made it."""
        found = self._folder.features_by_tile(most=self.features)
        tiles = {region: found.get(region, 0) for region in self._folder.grid if found.get(region, 0) < self.features}
        if tiles:
            self._folder.make_room(sum(region.bytes for region, had in tiles.items() if not had))
            self._folder.describe()
        return tiles

    def extend(self, region: Region, columns: slice, rows: Array, others: Array) -> bool:
        """Add these columns of the two sides' features to a tile that has all earlier ones, if it is still there."""
        before, after = self._folder.over(columns.start), self._folder.over(columns.stop)
        if (earlier := self._read(before, region) if columns.start else 0.0) is None:
            return False
        tables = [FeatureTable(rows)] if region.triangular else [FeatureTable(rows), FeatureTable(others)]
        products = FeatureSource.of_tables(self._source, tables)
        products.allow(self._source.working_bytes)
        products.in_float64 = not self._source.symmetric and min(self._source.shape) <= _MOST_ROWS_IN_FLOAT64
        values = products.block(np.arange(len(rows)), np.arange(len(others)))
        values *= self.features / columns.stop
        values += earlier * (columns.start / columns.stop)
        self._check_unchanged(region)
        after.write(region, values, self._precision, part=False)
        before.drop(region)
        return True


class _Pass:
    """It brings matrices of one kernel up to all its features. Samples that they share are run only once."""

    def __init__(self, matrices: Sequence[Means]) -> None:
        self._had = {(matrix, region): had for matrix in matrices for region, had in matrix.unfinished().items()}
        self._recipes = {_name(recipe): recipe for matrix in matrices for recipe in matrix.recipes}
        self._sides = {matrix: [_name(matrix.recipes[at]) for at in (0, -1)] for matrix in matrices}
        self._features = matrices[0].features
        room = max(matrix.step * _samples(matrix.recipes) for matrix in matrices)
        most, block = max(1, room // _samples(self._recipes.values())), matrices[0].recipes[0].widest_block
        least = min(self._had.values(), default=self._features)
        self._steps = list(_runs(slice(least, self._features), most // block * block or most, block))

    def run(self, progress: Progress) -> None:
        values = sum(int(mask.sum()) * _width(step) for step in self._steps for mask in self._wanted(step).values())
        entries = sum(region.entries * (self._features - had) for (_, region), had in self._had.items())
        total = values * _ENTRIES_PER_FEATURE + entries + 1
        with tracked(progress, total) as advance:
            forward = forwarding(advance, total)
            with tracked(forward, total) as counted:
                for step in self._steps:
                    self._add(step, counted)
            forward(1, 1)  # a tile that turned out damaged has dropped out of the count

    def _due(self, step: slice) -> list[tuple[Means, Region]]:
        return [tile for tile, had in self._had.items() if had < step.stop]

    def _wanted(self, step: slice) -> dict[str, Array]:
        """A mask for each set of samples."""
        masks = {name: np.zeros(len(recipe.samples), bool) for name, recipe in self._recipes.items()}
        for matrix, region in self._due(step):
            first, second = self._sides[matrix]
            masks[first][region.rows] = masks[second][region.columns] = True
        return masks

    def _add(self, step: slice, advance: Advance) -> None:
        values = {
            name: _computed(self._recipes[name], mask, step, advance) for name, mask in self._wanted(step).items()
        }
        for matrix, region in self._due(step):
            lacking = slice(self._had.pop((matrix, region)), step.stop)
            first, second = (values[name][:, -_width(lacking) :] for name in self._sides[matrix])
            if matrix.extend(region, lacking, first[region.rows], second[region.columns]):
                self._had[matrix, region] = step.stop
            advance(region.entries * _width(lacking))


def _name(recipe: Recipe) -> str:
    return f"{recipe.samples.hash} {recipe.samples.step_identity}"


def _samples(recipes: Iterable[Recipe]) -> int:
    return sum(len(recipe.samples) for recipe in recipes)


def _width(columns: slice) -> int:
    return int(columns.stop - columns.start)


def _runs(columns: slice, width: int, block: int) -> Iterator[slice]:
    """Of at most `width`. They meet between blocks if that allows it, so that no copy of a network is run twice."""
    first = columns.start - columns.start % min(block, width)
    for start in range(first, columns.stop, width) if _width(columns) else ():
        yield slice(max(start, columns.start), min(start + width, columns.stop))


def _computed(recipe: Recipe, wanted: Array, columns: slice, advance: Advance) -> Array:
    """The rows that are not `wanted` stay unwritten, and so take no memory."""
    values = np.empty((len(wanted), _width(columns)), np.float32)
    for rows in recipe.row_spans:
        numbers = rows.start + np.flatnonzero(wanted[rows])
        for block in _runs(columns, recipe.widest_block, recipe.widest_block) if len(numbers) else ():
            values[numbers, block.start - columns.start : block.stop - columns.start] = recipe.computed(numbers, block)
            advance(len(numbers) * _width(block) * _ENTRIES_PER_FEATURE)
    return values


class GrowingGram(TiledGram):
    _keeper: Means

    def _compute(self, progress: Progress, others: Sequence[Gram] = ()) -> None:
        keepers = [gram._keeper for gram in (self, *others) if isinstance(gram, GrowingGram)]
        _Pass([keeper for keeper in keepers if keeper.kernel == self._keeper.kernel]).run(progress)
        super()._compute(None)

    def _product(self, vectors: Array, progress: Progress = None) -> Array:
        if progress:
            self._compute(progress)
        return super()._product(vectors)
