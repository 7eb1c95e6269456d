"""The plan of a fit. It is a pure function of sizes, memory and options, so a dry run can print what a fit will do."""

import math
from typing import NamedTuple

from widelimit._util.memory import require
from widelimit.engines.evaluator import TILE_BYTES
from widelimit.planning.placement import MatrixSizes, Placement, place
from widelimit.solvers.conjugate_gradient import ConjugateGradient
from widelimit.solvers.flow import GradientFlow
from widelimit.solvers.interface import chosen_solvers
from widelimit.solvers.spectrum import eigh_bytes, eigh_flops
from widelimit.solvers.system import Solver, SystemSizes

LARGEST_RIDGE_SEARCH = 4000  # samples; the eigendecomposition takes ten seconds on two cores
_CALIBRATION_SAMPLES, _FEWEST_LEFT_OUT, _FEWEST_SEARCHED = 1500, 50, 10
_TARGET_COPIES = 14  # arrays of the targets' size that a fit holds beside the solver's


class FitPlan(NamedTuple):
    matrix: MatrixSizes
    placement: Placement
    ridge: float | None  # None takes the best one for the samples that are left out
    left_out: int  # samples: for the ridge, a classifier's probabilities and the held-out estimate
    solvers: tuple[Solver, ...]  # to try, in order
    solvers_if_singular: tuple[Solver, ...]  # only the entries can tell that a ridge above 0 is too small to help
    passes: int  # over the matrix
    flops: float  # apart from the kernel's
    memory_bytes: int
    disk_bytes: int  # in the store

    @property
    def matrix_bytes(self) -> int:
        """Of its entries, or of the features that stand for them."""
        return self.placement.grid.bytes if self.placement.grid else 4 * self.matrix.samples * self.matrix.features


def plan_fit(
    matrix: MatrixSizes,
    memory: int,
    *,
    targets: int,
    observations: int,
    classifies: bool,
    centred: bool,
    ridge: float | None,
    solver: Solver | None,
) -> FitPlan:
    """`observations` can be left out one at a time. It refuses a fit that cannot keep to `memory`."""
    rows = matrix.shape[0]
    reserved = target_bytes(rows, targets, classifies, memory)
    reserved += weight_bytes(matrix, targets, memory - reserved)
    placement = place(matrix, memory - reserved)
    spare = max(placement.spare_bytes, 0)

    ridge = 0.0 if ridge is None and isinstance(solver, GradientFlow) else ridge
    left_out = min(observations, LARGEST_RIDGE_SEARCH if ridge is None else _CALIBRATION_SAMPLES)
    left_out *= ridge is None or classifies
    require(leave_one_out_bytes(min(left_out, _FEWEST_LEFT_OUT)), spare, "Choosing the ridge", "Allow more memory.")
    left_out = min(left_out, _most_left_out(spare))

    width = 0 if placement.form == "entries" else (matrix.features or matrix.columns) + centred
    system = SystemSizes(rows, spare, width, placement.most_gathered, may_be_singular=ridge == 0)
    # A classifier's outputs are only compared with each other, on a scale of 1.
    iterative = ConjugateGradient(tol=1e-3 if classifies else 1e-4)
    solvers = chosen_solvers(solver, system, iterative)
    if_singular = chosen_solvers(solver, system._replace(may_be_singular=True), iterative)
    costs = [each._cost(system, targets) for each in solvers]

    flops, passes = costs[0].flops + eigh_flops(left_out), costs[0].passes
    if placement.form == "entries":  # the features' products are in float32, which is twice as fast
        flops += rows * (rows + 1) // 2 * matrix.features
    tiles = (placement.readers + 1) * placement.grid.largest_tile_bytes if placement.grid else 0
    taken = reserved + matrix.input_bytes + placement.held_bytes + placement.kept_bytes + tiles
    # What is kept is computed before the solver starts, but the allocator holds on to some of what that freed.
    computing = min(placement.working_bytes, TILE_BYTES) + 4 * rows * placement.step
    phases = computing, max(leave_one_out_bytes(left_out), *(c.bytes for c in costs))
    taken += sum(phases) if placement.lost_share else max(phases) + min(phases) // 2
    disk = 4 * rows * matrix.features * (not matrix.grows) + (placement.grid.bytes if placement.grid else 0)
    disk *= matrix.home == "store"
    return FitPlan(matrix, placement, ridge, left_out, solvers, if_singular, passes, flops, min(taken, memory), disk)


def plan_kernel_search(rows: int, memory: int) -> int:
    """How many of a table's rows the search for its kernel takes. The matrices of its candidates need room too."""
    return min(rows, max(_most_left_out(memory * 2 // 3), _FEWEST_SEARCHED))


def target_bytes(rows: int, targets: int, classifies: bool, memory: int) -> int:
    """What a fit needs for its arrays with a column for each target. It is refused if `memory` has no room."""
    needed = 8 * _TARGET_COPIES * rows * targets
    job = f"Fitting {targets:,} {'classes' if classifies else 'targets'} to {rows:,} samples"
    require(needed, memory, job, "Allow more memory, or use fewer samples.")
    return needed


def weight_bytes(matrix: MatrixSizes, targets: int, memory: int) -> int:
    """The same for the primal weights, through which a product may go."""
    if not matrix.features or matrix.finished:
        return 0
    needed, job = 16 * matrix.features * targets, f"Weighting {matrix.features:,} features for {targets:,} outputs"
    require(needed, memory, job, "Allow more memory, or use fewer features.")
    return needed


def leave_one_out_bytes(count: int) -> int:
    return eigh_bytes(count) + 8 * count**2


def _most_left_out(memory: int) -> int:
    return min(LARGEST_RIDGE_SEARCH, math.isqrt(memory // leave_one_out_bytes(1)))
