"""The work, memory and disk that a job will take, found without doing it."""

import copy
import pickle
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.errors import ResourceError
from widelimit._util.memory import budget, require
from widelimit.auto.backbones import Embedder, as_pictures, most_thumbnail_bytes
from widelimit.auto.column_maps import map_bytes
from widelimit.auto.large_tables import plan_sizes
from widelimit.auto.preparing import Prepared
from widelimit.auto.refining import MOST_CENTRES, MOST_ROWS, ROUNDS
from widelimit.auto.table_search import SEARCHED_ROWS
from widelimit.auto.two_stages import USUAL_CENTRES
from widelimit.data.images.pictures import Pictures
from widelimit.data.preprocessing import ZCA, chunk_bytes
from widelimit.data.sampling import subsample
from widelimit.engines.evaluator import TILE_BYTES
from widelimit.estimators.base import KernelModel
from widelimit.estimators.new_samples import restored
from widelimit.kernels.augmentation import Augmentation
from widelimit.kernels.base import BaseKernel
from widelimit.kernels.users import as_kernel
from widelimit.matrices.fitting import fitted_kernel, fitted_step, learning_bytes
from widelimit.matrices.samples import Samples
from widelimit.matrices.store import store_root
from widelimit.planning.fit import FitPlan, leave_one_out_bytes, target_bytes
from widelimit.planning.gram import Matrix
from widelimit.solvers.cholesky import factor_bytes
from widelimit.solvers.flow import GradientFlow
from widelimit.solvers.spectrum import eigh_flops

_LEARNING_SAMPLES, _LEARNING_PASSES = 5000, 8  # learning filters takes about as long as the features of so many
_SEARCHED_MATRICES = 50  # a table's search, in eigendecompositions
_MEMBERS = 3  # if all earn a share
_NUMBERS_PER_SAMPLE = 4  # in a model file, beside the coefficients: a weight, a target and two row numbers
_BYTES_PER_ROW = 200  # of a large table, for its hash and its places in lists of rows
_PROGRAM_BYTES = 2_000_000  # of compiled code and small objects, which no budget counts


class Forecast(NamedTuple):
    kernel: BaseKernel
    samples: Samples  # to time it on
    size: int  # in samples
    evaluations: float  # of the kernel's entries or, if it has features, of a sample's
    flops: float
    memory_bytes: int
    disk_bytes: int
    plan: FitPlan | None = None
    refusal: str = ""  # the figures are then for ample memory
    pictures: tuple[Embedder, Pictures] | None = None  # whose features come first; the rest is for stand-ins of those

    def after_embedding(self, embedder: Embedder, pictures: Pictures, *, fits: bool, stores: bool) -> "Forecast":
        thumbnails = most_thumbnail_bytes(len(pictures)) * fits
        return self._replace(
            memory_bytes=self.memory_bytes + embedder.working_bytes + thumbnails,
            disk_bytes=self.disk_bytes + thumbnails + 4 * embedder.width * len(pictures) * stores,
            pictures=(embedder, pictures),
        )


def forecast_fit(job: Prepared) -> Forecast:
    if embedder := job.embedder:
        rows, stores = np.arange(len(job.chosen)), job.estimator.store is not None
        rest = job._replace(x=embedder.stand_ins(len(rows)), y=job.y[job.chosen], chosen=rows, embedder=None)
        return forecast_fit(rest).after_embedding(embedder, as_pictures(job.x)[job.chosen], fits=True, stores=stores)
    try:
        return _forecast(job, job.estimator)
    except ResourceError as error:
        return _forecast(job, copy.copy(job.estimator).set_params(memory=1e18))._replace(refusal=f"{error}")


def _forecast(job: Prepared, given: KernelModel) -> Forecast:
    """The fit's own first steps make the plan. Only what is costly to learn has a stand-in, learned from a piece."""
    if job.table.is_large:
        return _large_forecast(job, given)
    x, allowed, limited = job.x, budget(given.memory), len(job.chosen) < len(job.x)
    flips, values = Augmentation.asked(*given._augments, x), x.size // len(x)
    step = fitted_step(given.preprocess, Samples(flips.all_views(x[:256])), None, budget(None))
    kernel = fitted_kernel(as_kernel(given.kernel), Samples(x[:: max(1, len(x) // 16)], step), None, budget(None))
    model = copy.copy(given).set_params(kernel=kernel, preprocess=step, store=None, client=None, memory=allowed)
    if job.table.searched_rows and model.ridge == "auto" and not isinstance(model.solver, GradientFlow):
        model.ridge = 1.0  # the search gives one
    chosen = x[job.chosen] if limited else x
    unstored, distinct = model._shaped_like(x)._task(chosen, job.y[job.chosen], None)
    assert isinstance(unstored, Matrix)
    work = replace(unstored, root=None if given.store is None else store_root(given.store))

    seen = len(x) * flips.views
    directions = min(seen, values) * isinstance(step, ZCA)
    whitening, learning = 8 * values * directions, step._fit_bytes(flips.all_views(x)) if isinstance(step, ZCA) else 0
    require(learning * (not limited), allowed, f"Fitting {step}", "Allow more memory, or fit it beforehand.")
    filtering = learning_bytes(as_kernel(given.kernel), chosen)
    require(filtering, allowed, "Learning the filters", "Allow more memory, or use smaller images or fewer filters.")
    plan, targets = model._plan(work, distinct), distinct.targets.shape[1]
    matrix, placement, rows = plan.matrix, plan.placement, plan.matrix.shape[0]

    evaluations: float
    if matrix.features:  # features that are lost are needed again for the weights
        evaluations = rows * (1 + flips.copies) * (1 if placement.holds[1] or (work.root and not matrix.grows) else 2)
    else:
        evaluations = len(chosen) * flips.pairs * (rows + 1) // 2
    evaluations *= max(1, plan.passes * placement.lost_share)
    evaluations += min(_LEARNING_SAMPLES, _LEARNING_PASSES * len(chosen)) * bool(filtering)
    flops = plan.flops + (seen + 4 * rows) * values * directions + eigh_flops(directions)
    flops += eigh_flops(job.table.searched_rows) + _SEARCHED_MATRICES * eigh_flops(
        min(job.table.searched_rows, SEARCHED_ROWS)
    )
    members = _MEMBERS * job.table.averages  # each is searched for, and then fitted
    flops += members * (plan.flops + eigh_flops(job.table.searched_rows) + 10 * eigh_flops(min(rows, SEARCHED_ROWS)))
    evaluations *= 1 + members
    factored = bool((cache := given._factor_cache) and cache.takes(rows) and not (given._classifies or matrix.features))
    factor = factor_bytes(rows) * (factored and factor_bytes(rows) <= placement.spare_bytes)
    flops += rows**3 // 2 * bool(factor)

    learned = whitening + len(pickle.dumps(kernel))  # a kernel's size is that of its filters
    file = chosen.nbytes + 8 * _NUMBERS_PER_SAMPLE * len(chosen) + 8 * rows * targets
    misses = (job.table.searched_rows or plan.left_out) * (not given._classifies)  # of held-out rows
    kept = placement.held_bytes * form.map._saved_bytes // 4 if (form := work.source.kernel._feature_form) else 0
    file += 8 * misses * (2 + targets) + learned + (kept if matrix.finished else 8 * matrix.features * targets)
    file += 8 * members * rows * targets + map_bytes(values) * job.table.averages
    # A store keeps what was learned too. A whitening that was fitted beforehand is then in the model twice.
    disk = file + (plan.disk_bytes + learned + whitening * limited) * bool(work.root)
    # A table is held as it was read, as numbers, and with its columns weighted.
    data = x.nbytes * (3 if job.encoding else 1) + chosen.nbytes * limited
    search = leave_one_out_bytes(job.table.searched_rows)
    copies = allowed - work.memory  # of the samples
    # The step learns from all the samples and their views, a chunk at a time.
    learning += (x.nbytes * flips.views * (flips.views > 1) * limited + chunk_bytes(seen * values)) * (step is not None)
    beside = placement.kept_bytes * job.table.averages  # the first matrix stays while a member is fitted
    fitting = max(learning, filtering, plan.memory_bytes + beside, (placement.kept_bytes + factor) * bool(factor))
    phases = search + min(2 * search, TILE_BYTES), copies + fitting, 2 * file
    memory = data + learned + max(phases) + _PROGRAM_BYTES
    return Forecast(kernel, work.source.rows, len(chosen), evaluations, flops, memory, disk, plan)


def _large_forecast(job: Prepared, given: KernelModel) -> Forecast:
    """A fit to the searched rows, and then two stages for each model that may earn a share."""
    y, rows, allowed = job.y[job.chosen], len(job.chosen), budget(given.memory)
    searched = job.chosen[subsample(y, job.table.searched_rows, stratify=given._classifies)]
    first = _forecast(job._replace(chosen=searched, table=job.table._replace(is_large=False)), given)
    targets, models = len(np.unique(y)) if given._classifies else y[0].size, 1 + _MEMBERS * job.table.averages
    sizes = plan_sizes(rows, targets, given._classifies, allowed)
    file = rows * (job.x[0].nbytes + 8 * _NUMBERS_PER_SAMPLE + models * (4 + 8 * targets))
    stages = sizes.bytes + target_bytes(rows, targets, given._classifies, allowed) + _BYTES_PER_ROW * rows
    refining = ROUNDS // 2 * min(rows, MOST_ROWS) * min(sizes.centres, MOST_CENTRES) * job.table.averages
    each = [sizes] * job.table.averages + [sizes.at_most(USUAL_CENTRES)] * (models - job.table.averages)
    return first._replace(
        size=rows,
        evaluations=first.evaluations + refining + sum(rows * (2 * centres + cell) for centres, cell in each),
        flops=first.flops + sum(rows * (centres**2 + cell**2) + 3 * eigh_flops(centres) for centres, cell in each),
        memory_bytes=first.memory_bytes + max(stages, 2 * file),
        disk_bytes=first.disk_bytes + file,
    )


def forecast_prediction(model: KernelModel, x: Array) -> Forecast:
    kernel, train = as_kernel(model.kernel_), restored(model.x_train_)
    new = Samples(model._matching(x), model.preprocess_)
    width = new.feature_blocks(form)[-1].stop if (form := kernel._feature_form) else 0
    met = len(train) if model.solved_rows_ is None else len(model.solved_rows_)  # members have about as many
    entries = len(new) * met * model._augmentation.views * (model.feature_weights_ is None)
    entries *= 1 + len(model.members_)
    memory = new.raw.nbytes + train.nbytes + min(8 * (new.raw.size + train.size) + TILE_BYTES, budget(model.memory))
    memory += 4 * width * (len(new) + len(train)) * (entries > 0)
    disk = (8 * entries + 4 * width * len(new) * (not (form and form.series))) * (model.store is not None)
    timed = new if width else Samples(train, new.step)
    evaluations = len(new) * (1 + model.augment_) if width else entries * (1 + model.augment_) ** 2
    return Forecast(kernel, timed, len(new), evaluations, entries * width, memory, disk)
