"""A kernel model whose cost grows only as its rows do: one model on Nyström centres, and local ones of what it misses.

The first learns from all the rows what holds everywhere. The others learn detail that is too fine for its centres.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve, eigh

from widelimit._util.blas import on_one_blas_thread, row_products
from widelimit._util.checks import Array, spans
from widelimit._util.memory import require
from widelimit._util.progress import Advance
from widelimit._util.threads import interruptible
from widelimit.estimators.cells import Cuts, by_cell
from widelimit.estimators.members import ColumnMap, Local, Member
from widelimit.estimators.training_set import TrainingSet
from widelimit.solvers.pivoting import pivoted
from widelimit.solvers.system import noise_level

USUAL_CENTRES, _FEWEST_CENTRES, _ROWS_PER_CENTRE, _CANDIDATES_PER_CENTRE = 2048, 64, 12, 4
_MOST_CENTRES, _CENTRES_PER_ROOT = 4096, 4  # of the number of rows, where that gives more than the usual
_CELL_ROWS, _CUTTING_ROWS, _TRIED_CELLS = 1000, 48, 128  # the second in each cell
_MATRICES = 14  # of the centres' size, at the most at once
_RIDGES, _LOCAL_RIDGES = np.logspace(3, -5, 17), np.logspace(2, -3, 9)  # times that of the search
_JITTER = 1e-7  # on the centres' matrix. Normal equations square its condition, and keep no finer direction.
PASSES = 3  # over the rows


class Sizes(NamedTuple):
    centres: int
    cell_rows: int  # about the most; one with twice as many leaves out the rest

    @classmethod
    def of(cls, rows: int, memory: int) -> "Sizes":
        require(cls(_FEWEST_CENTRES, 0).bytes, memory, f"A model of {rows:,} rows", "Allow more memory.")
        side = min(_MOST_CENTRES, math.isqrt(memory // cls(1, 0).bytes))
        wanted = max(min(rows // _ROWS_PER_CENTRE, USUAL_CENTRES), _CENTRES_PER_ROOT * math.isqrt(rows))
        return cls(min(side, wanted), min(side // 2, _CELL_ROWS))

    def at_most(self, centres: int) -> "Sizes":
        return self._replace(centres=min(self.centres, centres))

    @property
    def bytes(self) -> int:
        return 8 * _MATRICES * max(self.centres, 2 * self.cell_rows) ** 2


class Trial(NamedTuple):
    member: Member
    sums: Array
    ridge: Array  # one, as a multiple of the member's
    error: float


@dataclass(frozen=True)
class TwoStages:
    """A model of the `shown` rows chooses each ridge on the `scored` ones. The final one has the `hidden` rows too."""

    training: TrainingSet
    targets: Array  # these two for all of its samples. The targets span at most 1.
    weights: Array
    shown: Array  # each in a random order
    hidden: Array
    scored: Array  # some of the hidden ones
    sizes: Sizes
    seed: int

    def trial(self, member: Member, advance: Advance = lambda count: None) -> Trial:
        """The first stage on the shown rows, at its best ridge."""
        member = member._replace(centres=self._centres(member))
        sums = self._sums(member, self.shown, advance)
        tried = self._solved(member, sums, _RIDGES)
        errors = sum(self._errors(tried.outputs(self.training, self._x[at]), at) for at in self.pieces(self.scored))
        best, width = np.argmin(errors), self.targets.shape[1]
        own = slice(best * width, (best + 1) * width)
        tried = tried._replace(coef=tried.coef[:, own], intercept=tried.intercept[own])
        return Trial(tried, sums, _RIDGES[[best]], float(np.min(errors)))

    def fitted(self, member: Member, near: Member, advance: Advance) -> tuple[Member, Array]:
        """With local models on the map of `near`. Also the outputs at the scored rows, of the trial model."""
        (member, sums, ridge, _), rows = self.trial(member, advance), np.r_[self.shown, self.hidden]
        final = self._solved(member, sums + self._sums(member, self.hidden, advance), ridge)
        both = final._replace(coef=np.c_[member.coef, final.coef], intercept=np.r_[member.intercept, final.intercept])
        cuts, mapped = self._cuts(near), ColumnMap(*near.column_map)
        misses, cells = np.tile(self.targets, 2), np.zeros(len(self._x), int)
        for piece in self.pieces(rows):
            misses[piece] -= both.outputs(self.training, self._x[piece])
            cells[piece] = cuts(mapped(self._x[piece]))
            advance(len(piece))
        blind, misses = np.hsplit(misses, 2)
        outputs = (self.targets - blind)[self.scored]
        if len(ridge := self._local_ridge(near, cuts, cells, blind)):
            near = self._with_local(near, cuts, cells, self.shown, blind, ridge)
            outputs += near.local_outputs(self.training, self._x[self.scored])
            near = self._with_local(near, cuts, cells, np.random.default_rng(0).permutation(rows), misses, ridge)
        advance(len(rows))
        return final._replace(local=near.local), outputs

    @property
    def _x(self) -> Array:
        return self.training.samples.raw

    def pieces(self, rows: Array) -> list[Array]:
        return [rows[at] for at in spans(len(rows), 4 * self.sizes.cell_rows)]

    def _errors(self, outputs: Array, rows: Array, targets: Array | None = None) -> Array:
        """Of several models, whose outputs stand side by side. No miss counts for more than the targets' range."""
        targets = (self.targets if targets is None else targets)[rows, None]
        misses = outputs.reshape(len(rows), -1, targets.shape[-1]) - targets
        return self.weights[rows] @ np.square(misses.clip(-1, 1)).sum(axis=2)

    def _centres(self, member: Member) -> Array:
        candidates = self.shown[: _CANDIDATES_PER_CENTRE * self.sizes.centres]
        among = member.among(self.training, candidates)
        gram, random = replace(among.matrix(), reused=False).gram(), np.random.default_rng(self.seed)
        noise, rank = noise_level(gram._diagonal(), among.kernel.precision), min(self.sizes.centres, len(candidates))
        pivots = pivoted(gram, noise, rank, random).pivots[:rank]
        return candidates[pivots] if len(pivots) else candidates[:1]

    def _sums(self, member: Member, rows: Array, advance: Advance) -> Array:
        """The weighted products of the columns [k(x, centres), targets, 1]."""
        centres, mapped = member.among(self.training, member.centres), ColumnMap(*member.column_map)
        sums = np.zeros((len(centres.samples) + self.targets.shape[1] + 1,) * 2)
        usual = _entries(centres).mean(axis=0)  # left in, it would cost the sums digits
        for piece in self.pieces(rows):
            block = np.c_[_entries(centres, mapped(self._x[piece])), self.targets[piece], np.ones(len(piece))]
            block[:, : len(usual)] -= usual
            block *= np.sqrt(self.weights[piece])[:, None]
            sums += row_products(block.T)
            advance(len(piece))
        return sums

    def _solved(self, member: Member, sums: Array, ridges: Array) -> Member:
        """With the coefficients at each ridge side by side."""
        centres = member.among(self.training, member.centres)
        among, means, count = _entries(centres), sums[-1] / sums[-1, -1], len(centres.samples)
        centred, usual = sums - np.outer(sums[-1], means), among.mean(axis=0)
        among[np.diag_indices(count)] += _JITTER * (among.diagonal().mean() or 1)
        values, vectors = interruptible(lambda: eigh(centred[:count, :count], among, overwrite_b=True))
        parts, values = vectors.T @ centred[:count, count:-1], np.abs(values)[:, None]
        coef = np.hstack([vectors @ (parts / (values + member.ridge * ridge)) for ridge in ridges])
        intercept = np.tile(means[count:-1], len(ridges)) - (usual + means[:count]) @ coef
        return member._replace(coef=coef, intercept=intercept)

    def _cuts(self, member: Member) -> Cuts:
        """From a sample of the rows, which takes no more memory than the centres' matrices do."""
        mapped, count = ColumnMap(*member.column_map), len(self.shown) + len(self.hidden)
        room = self.sizes.bytes // (8 * 6 * len(mapped.mean))
        rows = np.random.default_rng(self.seed).permutation(np.r_[self.shown, self.hidden])
        rows = rows[: min(room, count * _CUTTING_ROWS // self.sizes.cell_rows)]
        return Cuts.halving(mapped(self._x[rows]), max(1, len(rows) * self.sizes.cell_rows // count))

    def _local_ridge(self, member: Member, cuts: Cuts, cells: Array, misses: Array) -> Array:
        """The best on some of the cells, or none if local models do not help."""
        tried = np.random.default_rng(self.seed).permutation(cuts.cells)[:_TRIED_CELLS]
        shown, scored = (rows[np.isin(cells[rows], tried)] for rows in (self.shown, self.scored))
        if not (len(shown) and len(scored)):
            return np.empty(0)
        trial = self._with_local(member, cuts, cells, shown, misses, _LOCAL_RIDGES)
        outputs = np.c_[0 * misses[scored], trial.local_outputs(self.training, self._x[scored])]
        best = self._errors(outputs, scored, misses).argmin()
        return _LOCAL_RIDGES[best - 1 : best] if best else np.empty(0)

    def _with_local(
        self, member: Member, cuts: Cuts, cells: Array, rows: Array, misses: Array, ridges: Array
    ) -> Member:
        parts = [rows[places[: 2 * self.sizes.cell_rows]] for _, places in by_cell(cells[rows])]
        with on_one_blas_thread(True):
            coef = np.vstack([self._cell_coef(member, part, misses[part], ridges) for part in parts])
        rows = np.concatenate(parts)
        starts = np.searchsorted(cells[rows], np.arange(cuts.cells + 1))
        return member._replace(local=tuple(Local(member.column_map, tuple(cuts), starts, rows.astype(np.uint32), coef)))

    def _cell_coef(self, member: Member, rows: Array, misses: Array, ridges: Array) -> Array:
        cell = member.among(self.training, rows)
        matrix = _entries(cell)
        diagonal, parts = matrix.diagonal() + 4 * noise_level(matrix.diagonal(), cell.kernel.precision), []
        for ridge in ridges:
            np.fill_diagonal(matrix, diagonal + member.ridge * ridge / self.weights[rows])
            parts.append(cho_solve(cho_factor(matrix.T, lower=True, check_finite=False), misses, check_finite=False))
        return np.hstack(parts)


def _entries(training: TrainingSet, z: Array | None = None) -> Array:
    """k(z, X), or k(X, X)."""
    x1, x2 = (training.samples.raw, None) if z is None else (z, training.samples.raw)
    return training.kernel._matrix(x1, x2, None, training.memory)
