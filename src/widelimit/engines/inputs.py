"""Whether samples suit a network. All of it is known before any work."""

from collections.abc import Callable

import numpy as np

from widelimit._util.checks import Array, has_edges, scan_spans
from widelimit._util.errors import ArchitectureError, WidelimitError, prefixed
from widelimit._util.ragged import Ragged
from widelimit.networks.plan import Plan


def check_inputs(name: str, x: Array, plan_for: Callable[[tuple[int, ...]], Plan]) -> None:
    if not isinstance(x, Ragged):
        plan = plan_for(x.shape[1:])
    else:
        plan = _common_plan(name, {shape: rows[0] for shape, rows in x.rows_by_shape().items()}, plan_for)
    if plan.needs_edges and not has_edges(x):
        raise ArchitectureError(f"Aggregate needs edges, but {name} holds arrays. Pass a list of Graph(nodes, edges).")
    if plan.vocabulary:
        _check_tokens(name, x, plan.vocabulary)


def kept_positions(name: str, x: Array, plan_for: Callable[[tuple[int, ...]], Plan]) -> int:
    check_inputs(name, x, plan_for)
    counts = {plan_for(shape).kept for shape in (x.rows_by_shape() if isinstance(x, Ragged) else [x.shape[1:]])}
    if len(counts) > 1:
        raise WidelimitError(
            f"The samples of {name} end with {min(counts)} to {max(counts)} positions, which do not fit in one array. "
            "Pass one size at a time."
        )
    return counts.pop()


def _common_plan(name: str, samples: dict[tuple[int, ...], int], plan_for: Callable[[tuple[int, ...]], Plan]) -> Plan:
    plans: list[Plan] = []
    for shape, number in samples.items():
        subject = f"Sample {number} of {name} (counting from 0) has shape {shape}"
        with prefixed(f"{subject}."):
            plans.append(plan := plan_for(shape))
        if plan.channels != plans[0].channels:
            raise WidelimitError(
                f"{subject}, and sample 0 has {next(iter(samples))}. Vectors must all have one shape. Pass sequences "
                "as (length, channels), or begin the network with an Embedding for tokens."
            )
        for (layer, found), (_, usual) in zip(plan.flattened, plans[0].flattened, strict=True):
            if found != usual:
                raise ArchitectureError(
                    f"{subject}, so layer {layer} meets {found} positions, and for sample 0 {usual}. Resize or pad the "
                    "samples to match, or use GlobalAvgPool()."
                )
    return plans[0]


def _check_tokens(name: str, x: Array, vocabulary: int) -> None:
    if isinstance(x, Ragged):
        blocks = ((number, sample[None]) for number, sample in enumerate(x.items))
    else:
        blocks = ((at.start, np.asarray(x[at])) for at in scan_spans(x))
    for start, tokens in blocks:
        if (wrong := (tokens < 0) | (tokens >= vocabulary) | (tokens != np.floor(tokens, dtype=float))).any():
            row, position = np.argwhere(wrong)[0]
            raise WidelimitError(
                f"Sample {start + row} of {name} (counting from 0) has the token {tokens[row, position]} at position "
                f"{position}, but the Embedding takes whole numbers from 0 to {vocabulary - 1}."
            )
