"""Kernel inducing points (Nguyen et al. 2021), by Adam on batches of the data."""

import math
import os
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from widelimit._util.checks import Array, file_path, of_one_shape, real_number, samples, whole_number
from widelimit._util.errors import WidelimitError
from widelimit._util.hashing import data_hash
from widelimit._util.memory import Memory, budget, require
from widelimit._util.progress import Progress, tracked
from widelimit._util.rows import dense
from widelimit.analysis.distillation.checkpoint import Checkpoint, State
from widelimit.analysis.distillation.inputs import Table, Targets, check_kernel, check_step
from widelimit.data.preprocessing import Preprocessor
from widelimit.kernels.base import KernelLike
from widelimit.kernels.users import as_kernel
from widelimit.matrices.fitting import fitted_step
from widelimit.matrices.samples import Samples

_BATCH_OF_ROWS, _BATCH_OF_IMAGES = 1024, 64
_FEWEST_FOR_SPREADS = 256
_TARGETS_RATE = 0.3  # as a share of the samples'
_FORGETTING, _FORGETTING_OF_SQUARES = 0.1, 0.01
_JITTER = 0.01  # equal samples would get equal slopes, and never part


def distill(
    kernel: KernelLike,
    x: ArrayLike,
    y: ArrayLike,
    size: int,
    *,
    steps: int,
    ridge: float = 1e-6,
    seed: int = 0,
    preprocess: Preprocessor | None = None,
    batch: int | None = None,
    rate: float = 0.1,
    checkpoint: str | os.PathLike[str] | None = None,
    memory: Memory = None,
    progress: Progress = None,
) -> tuple[Array, Array]:
    """A few synthetic samples that stand in for a data set.

    Adam moves the samples S and their targets Y to lower ‖y − k(x, S) (k(S, S) + ridge · I)⁻¹ Y‖². They are for
    `KernelRegressor(kernel, ridge=ridge, fit_intercept=False, preprocess=preprocess)`, with `preprocess` fitted to x.

    Args:
        kernel: One that has gradients: a `Kernel`, `Rbf` or `Linear`, or their sums, products and multiples.
        x: The n samples, all of one shape.
        y: Their targets, of shape (n,) or (n, c). Integers or text of shape (n,) are classes.
        size: The number of samples to make.
        steps: Of Adam.
        ridge: That of the fit to the distilled samples.
        seed: Of the start and of the batches.
        preprocess: `ZCA()` or `Standardize()`. The result is in the units of `x` all the same.
        batch: The samples that a step sees. The default is 1,024 rows of a table, or 64 other samples.
        rate: The share of its spread by which the first step moves each value.
        checkpoint: A file that keeps the state, so that the same call continues from it.
        memory: The most that the call may allocate, such as `"2GB"`.
        progress: True for a bar, or a function of (done, total).

    Returns:
        S and Y, shaped like `x` and `y` with `size` rows. For classes, Y has a column for each of `np.unique(y)`.

    Examples:
        >>> import numpy as np, widelimit as wl
        >>> x = np.random.default_rng(0).normal(size=(100, 3))
        >>> x_small, y_small = wl.distill(wl.Linear(), x, x @ [1.0, 2.0, 3.0], 1, steps=300)
        >>> (x_small[0] * y_small / np.sum(x_small**2)).round(2)  # the weights of a fit to that one sample
        array([1., 2., 3.])
    """
    from widelimit.analysis.distillation.loss import loss_slopes

    wrapped, allowed = as_kernel(kernel), budget(memory)
    data = Samples(x := dense(of_one_shape("x", samples("x", x), "distill"), "distill", memory))
    size, steps = whole_number("size", size), whole_number("steps", steps, minimum=0)
    ridge, rate = real_number("ridge", ridge, minimum=0), real_number("rate", rate, positive=True)
    seed, usual = whole_number("seed", seed, minimum=0), _BATCH_OF_ROWS if x.ndim == 2 else _BATCH_OF_IMAGES
    batch = min(len(x), whole_number("batch", usual if batch is None else batch))
    if size > len(x):
        raise WidelimitError(f"Cannot distil {len(x):,} samples into {size:,}. Ask for fewer.")
    targets = Targets.of(y, len(x), size)
    needed = (96 * size + 32 * batch) * (x[0].size + math.prod(targets.shape)) + 64 * size * (size + batch)
    require(needed, allowed, f"Distilling into {size:,} samples", "Make fewer, lower batch, or allow more memory.")
    check_step(preprocess)
    check_kernel(wrapped, x.shape[1:])

    job = {"kernel": wrapped.fingerprint, "x": data.hash, "y": data_hash(targets.given), "size": size, "steps": steps}
    job |= {"ridge": ridge, "seed": seed, "batch": batch, "rate": rate, "preprocess": _identity(preprocess, data)}
    kept = Checkpoint(None if checkpoint is None else file_path("checkpoint", checkpoint), job)
    saved = kept.read()
    step = cast(Preprocessor | None, fitted_step(preprocess, data, None, allowed))
    table, rng = Table(x, step, targets), np.random.default_rng([seed, 0])
    typical = rng.permutation(len(x))[: max(batch, _FEWEST_FOR_SPREADS)]
    small, scales = table.rows(targets.drawn(size, rng)), table.spreads(typical)
    small[:, : x[0].size] += _JITTER * bool(steps) * scales[: x[0].size] * rng.normal(size=(size, x[0].size))
    scales[x[0].size :] *= _TARGETS_RATE

    state = saved or State(0, small, np.zeros_like(small), np.zeros_like(small))
    try:
        with tracked(progress, steps, "Distil") as advance:
            advance(state.done)
            while state.done < steps:
                chosen = np.random.default_rng([seed, 1 + state.done]).choice(len(x), batch, replace=False)
                slopes = loss_slopes(wrapped, ridge, table, state.small, table.rows(chosen), allowed - needed)
                state = _moved(state, slopes * scales, rate * scales * math.cos(math.pi / 2 * state.done / steps) ** 2)
                kept.write_if_due(state)
                advance(1)
    finally:
        if state.done:
            kept.write(state)
    return table.undone(state.small, typical)


def _identity(step: Preprocessor | None, data: Samples) -> str | None:
    return step and (getattr(step, "fingerprint_", None) or step._fingerprint_for(data.hash))


def _moved(state: State, slopes: Array, rates: Array) -> State:
    """One step of Adam."""
    done = state.done + 1
    mean = state.mean + _FORGETTING * (slopes - state.mean)
    square = state.square + _FORGETTING_OF_SQUARES * (slopes**2 - state.square)
    sizes = np.sqrt(square / (1 - (1 - _FORGETTING_OF_SQUARES) ** done))
    return State(done, state.small - rates * mean / (1 - (1 - _FORGETTING) ** done) / (sizes + 1e-12), mean, square)
