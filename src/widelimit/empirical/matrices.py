"""The kernels of one finite module."""

import itertools
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from widelimit._util.blas import row_products
from widelimit._util.checks import Array, one_of, spans
from widelimit._util.errors import WidelimitError
from widelimit._util.memory import Memory, budget, require
from widelimit._util.progress import Progress, tracked
from widelimit.empirical.batches import Batch, ModuleInputs
from widelimit.empirical.function import ModuleFunction, Output, Parameters, check_finite, differentiating
from widelimit.empirical.jacobians import Jacobians, NotVectorizableError, contracted
from widelimit.empirical.schedule import Job, Schedule, schedule
from widelimit.empirical.survey import Survey, same_outputs

_REDUCTIONS = ("mean", "trace", "full")
_REMEDY = "Use fewer samples or outputs, or allow more memory."
LARGEST_FORWARD_PASS = 200_000_000


def empirical_ntk(
    module: nn.Module,
    x1: ModuleInputs,
    x2: ModuleInputs | None = None,
    *,
    reduce: str = "mean",
    output: Output = None,
    parameters: Parameters = None,
    memory: Memory = None,
    progress: Progress = None,
) -> Array:
    """⟨∇f(x), ∇f(x')⟩ over the trainable parameters of a module.

    Args:
        module: Any PyTorch module. It runs in evaluation mode, on its own device, and is not changed.
        x1: n1 samples as the module takes them: an array or a tensor, or a tuple or dict of them.
        x2: n2 such samples. The default is `x1`.
        reduce: "full" keeps each pair of the module's o outputs, "trace" is the trace over them, and "mean" that / o.
        output: Picks a tensor from what the module returns: a key, a position or a function.
        parameters: Names, parameters or layers to differentiate by. The default is all that require a gradient.
        memory: The most that the call may allocate, such as `"2GB"`.
        progress: True for a bar, or a function of (done, total).

    Returns:
        A float64 array of shape (n1, n2), or (n1, n2, o, o) if it is "full".

    Examples:
        >>> import torch, widelimit as wl
        >>> wl.empirical_ntk(torch.nn.Linear(1, 2, bias=False), [[2.0], [3.0]], reduce="trace")  # 2 x x'
        array([[ 8., 12.],
               [12., 18.]])
    """
    function = ModuleFunction.of(module, output, parameters).with_parameters()
    return tangent_kernel(function, x1, x2, one_of("reduce", reduce, _REDUCTIONS), memory, progress)


def empirical_nngp(
    module: nn.Module,
    x1: ModuleInputs,
    x2: ModuleInputs | None = None,
    *,
    reduce: str = "mean",
    output: Output = None,
    memory: Memory = None,
) -> Array:
    """f(x) f(x')ᵀ for a module f. Its mean over initializations tends to the NNGP.

    Each output is one draw, so give the module many, or average over seeds.

    Args:
        module: Any PyTorch module. It runs in evaluation mode, on its own device, and is not changed.
        x1: n1 samples as the module takes them: an array or a tensor, or a tuple or dict of them.
        x2: n2 such samples. The default is `x1`.
        reduce: "full" keeps each pair of the module's o outputs, "trace" is the trace over them, and "mean" that / o.
        output: Picks a tensor from what the module returns: a key, a position or a function.
        memory: The most that the call may allocate, such as `"2GB"`.

    Returns:
        A float64 array of shape (n1, n2), or (n1, n2, o, o) if it is "full".

    Examples:
        >>> import widelimit as wl
        >>> module = wl.to_torch(wl.Serial(wl.Dense(50_000)), 1)
        >>> wl.empirical_nngp(module, [[1.0], [2.0]]).round(1)  # the NNGP is x x'
        array([[1., 2.],
               [2., 4.]])
    """
    function, reduce = ModuleFunction.of(module, output, None), one_of("reduce", reduce, _REDUCTIONS)
    first = outputs_of(function, "x1", x1, memory)
    second = first if x2 is None else outputs_of(function, "x2", x2, memory)
    outputs = same_outputs(first.shape[1], second.shape[1])
    size = 8 * len(first) * len(second) * (outputs**2 if reduce == "full" else 1) + first.nbytes + second.nbytes
    require(size, budget(memory), "This kernel", _REMEDY)
    if reduce == "full":
        return np.einsum("ma,nb->mnab", first, second)
    result = row_products(first, second)
    return np.divide(result, outputs if reduce == "mean" else 1, out=result)


def allowed_bytes(function: ModuleFunction, memory: Memory) -> int:
    device = function.like.device
    if memory is None and device.type == "cuda":
        return min(budget(None), int(0.8 * torch.cuda.mem_get_info(device)[0]))
    return budget(memory)


def outputs_of(function: ModuleFunction, name: str, x: ModuleInputs, memory: Memory) -> Array:
    """The module's values, as (samples, outputs)."""
    with differentiating():
        function = replace(function.runnable(), values_only=True)
        batch, allowed = function.checked(name, x), allowed_bytes(function, memory)
        survey = Survey.of(function, [(batch, 0)])
        each = survey.forward_bytes + survey.largest_bytes + 16 * survey.outputs
        taken = 8 * len(batch) * survey.outputs + survey.fixed_bytes
        require(taken + each, allowed, "Running the module", _REMEDY)
        result = np.empty((len(batch), survey.outputs))
        for rows in spans(len(batch), max(1, min(allowed - taken, LARGEST_FORWARD_PASS) // each)):
            values = check_finite(function.values(batch, rows))
            result[rows] = values.reshape(-1, survey.outputs).cpu().double().numpy()
    return result


def tangent_kernel(
    function: ModuleFunction, x1: ModuleInputs, x2: ModuleInputs | None, reduce: str, memory: Memory, progress: Progress
) -> Array:
    with differentiating():
        function = function.runnable()
        batches = [function.checked("x1", x1), *([] if x2 is None else [function.checked("x2", x2)])]
        job = Job((len(batches[0]), len(batches[-1])), x2 is None, reduce == "full")

        def attempt(*, vectorized: bool) -> Array:
            survey = surveyed(function, batches, vectorized=vectorized, stacklevel=6)
            shape = (*job.counts, *[survey.outputs] * 2 * job.full)
            plan = schedule(
                function, survey, job, vectorized, allowed_bytes(function, memory), 8 * int(np.prod(shape, dtype=float))
            )
            result = _assembled(plan, batches[0], batches[-1], job, np.zeros(shape), progress)
            return np.divide(result, survey.outputs if reduce == "mean" else 1, out=result)

        return vectorized_if_possible(attempt, batches)


def vectorized_if_possible(attempt: Callable[..., Array], batches: list[Batch]) -> Array:
    if all(batch.suits_vmap for batch in batches):
        with suppress(NotVectorizableError):  # outside a handler, the failed attempt's memory is free again
            return attempt(vectorized=True)
    return attempt(vectorized=False)


def surveyed(function: ModuleFunction, batches: list[Batch], *, vectorized: bool, stacklevel: int) -> Survey:
    # A module that vmap can run treats all samples alike. Any other may do anything for each.
    samples = [(batch, row) for batch in batches for row in range(1 if vectorized else len(batch))]
    survey = Survey.of(function, samples)
    if vectorized and survey.misleads_vmap:
        raise NotVectorizableError
    if not survey.used:
        raise WidelimitError("The output depends on none of these parameters. Check output= and parameters=.")
    if unused := [name for name in function.names if name not in survey.used]:
        warnings.warn(
            f"The output has no gradient by {len(unused)} of the parameters, such as {unused[0]}. If it "
            "should, clear any cache that the module keeps of them. Otherwise leave them out with parameters=.",
            stacklevel=stacklevel,
        )
    return survey


def _assembled(plan: Schedule, x1: Batch, x2: Batch, job: Job, result: Array, progress: Progress) -> Array:
    chunks = list(spans(plan.differentiator.survey.outputs, plan.outputs))
    output_pairs = list(itertools.product(chunks, chunks) if job.full else zip(chunks, chunks, strict=True))
    blocks = [
        (rows, columns)
        for rows in spans(len(x1), plan.per_block)
        for columns in spans(rows.stop if job.symmetric else len(x2), plan.per_block)
    ]
    held: dict[tuple[int, int, int], Jacobians] = {}
    entries = sum(result[at].shape[0] * result[at].shape[1] for at in blocks)
    with tracked(progress, len(output_pairs) * entries) as advance:
        for outputs, at in itertools.product(output_pairs, blocks):
            wanted = {
                (id(batch), rows.start, chunk.start): (batch, rows, chunk)
                for batch, rows, chunk in zip((x1, x2), at, outputs, strict=True)
            }
            held = {key: held[key] for key in wanted if key in held}
            for key in wanted.keys() - held.keys():
                held[key] = plan.differentiator.block(*wanted[key], plan.per_pass, in_pairs=plan.in_pairs)
            first, second = next(iter(wanted)), next(reversed(wanted))
            target = torch.from_numpy(result[(*at, *outputs) if job.full else at])
            for rows in spans(len(target), plan.per_tile):
                for columns in spans(rows.stop if job.symmetric and at[0] == at[1] else target.shape[1], plan.per_tile):
                    contracted(held[first].of(rows), held[second].of(columns), target[rows, columns])
                    check_finite(target[rows, columns].to(plan.differentiator.dtype))
                advance((rows.stop - rows.start) * target.shape[1])
    if job.symmetric:
        _mirror(result.reshape(*job.counts, *(result.shape[2:] or (1, 1))))
    return result


def _mirror(result: Array) -> None:
    for row in range(len(result)):
        result[:row, row] = result[row, :row].transpose(0, 2, 1)
        result[row, row] = (result[row, row] + result[row, row].T) / 2
