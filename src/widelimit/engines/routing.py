"""Which engine and which path a plan takes."""

import itertools
import math
import os
from collections.abc import Iterator
from functools import lru_cache
from typing import cast

import numpy as np

from widelimit._llvm.machine import host
from widelimit._util import gpu
from widelimit._util.threads import thread_count
from widelimit.engines.accuracy.guard import Guard
from widelimit.engines.compiled.body import Body
from widelimit.engines.compiled.head import Head
from widelimit.engines.compiled.images import ImageEvaluator
from widelimit.engines.compiled.limits import check_depth, check_size, obstacle
from widelimit.engines.compiled.rewriting import after_leading_steps, rewritten
from widelimit.engines.compiled.stages import Pool
from widelimit.engines.compiled.vectors import VectorEvaluator
from widelimit.engines.cpu.head import CpuHead
from widelimit.engines.cpu.pairs import CpuPairs
from widelimit.engines.cpu.recording import CpuRecorder
from widelimit.engines.dense.evaluator import DenseEvaluator
from widelimit.engines.evaluator import BatchedEvaluator, Block, Evaluator, Ready, Wrapping
from widelimit.engines.expansion import LONGER, ExpandedEvaluator, expanded, reach
from widelimit.engines.gpu import card
from widelimit.engines.gpu.checking import CheckedEvaluator, CheckedGradients
from widelimit.engines.gpu.pairs import GpuPairs
from widelimit.engines.gpu.vectors import GpuVectorEvaluator
from widelimit.engines.reference import ReferenceEvaluator
from widelimit.networks.maths import NUMPY
from widelimit.networks.plan import Collapse, Plan, Step

ENGINES = ("auto", "cpu", "gpu", "reference")
_USUAL = card.Launch()
_VALUES_WORTH_A_CARD = 2e8  # a few seconds of the CPU, which is what loading PyTorch takes


def evaluator(plan: Plan, tangent: bool, engine: str) -> Evaluator:
    def stage(number: int) -> Evaluator:
        if engine == "reference" or (one := next(itertools.islice(_ever_longer(plan), number, None))) is plan:
            return _plain_evaluator(plan, tangent, engine)
        series, general = (_plain_evaluator(each, tangent, engine) for each in (one, plan))
        return ExpandedEvaluator(series, general, lambda: stage(number + 1))

    return stage(0)


def _plain_evaluator(plan: Plan, tangent: bool, engine: str) -> Evaluator:
    if engine == "reference" or obstacle(plan):
        return batched_evaluator(plan, tangent, engine)
    return _compiled(plan, tangent, engine, slopes=False)


def _compiled(plan: Plan, tangent: bool, engine: str, *, slopes: bool) -> Evaluator:
    launch = _USUAL if _on_card(plan, engine) else None
    slopes &= bool(launch)  # the CPU has one evaluator for both
    return compiled_evaluator(plan, tangent, host().vector_bits, launch, insist=engine == "gpu", slopes=slopes)


def image_evaluators(plan: Plan, tangent: bool, engine: str) -> Iterator[ImageEvaluator]:
    """Those that have a backward pass, for the plan without its leading steps. Each takes larger inputs."""
    for one in _ever_longer(plan) if engine != "reference" and rewritten(plan)[1].body else ():
        if not obstacle(one):
            found = _compiled(one, tangent, engine, slopes=True)
            yield cast(ImageEvaluator, found.inner if isinstance(found, _WithInputSteps) else found)


def _ever_longer(plan: Plan) -> Iterator[Plan]:
    """Any series, each fitted when it is asked for, and then the plan itself."""
    if (plan.integrated or not obstacle(plan)) and (series := expanded(plan)) and not obstacle(series):
        yield series
        if (longer := expanded(plan, LONGER)) and longer != series:
            yield longer
    yield plan


def batched_evaluator(plan: Plan, tangent: bool, engine: str) -> BatchedEvaluator:
    """One that takes any plan."""
    if engine == "reference":
        return ReferenceEvaluator(plan, tangent)
    check_depth(plan)
    if plan.integrated:  # only NumPy can run these, and they take nearly all of the time
        return ReferenceEvaluator(plan, tangent, thread_count(), compiled=True)
    return DenseEvaluator(plan, tangent, _card_from(engine))


def require_engine(engine: str) -> None:
    if engine == "gpu" and not gpu.torch_card():
        card.require_card()


def _card_from(engine: str) -> float:
    """The values in a tile from which the dense engine asks PyTorch for a GPU."""
    require_engine(engine)
    if engine == "cpu":
        return math.inf
    return 0 if engine == "gpu" else _VALUES_WORTH_A_CARD


def describe_path(plan: Plan, engine: str) -> str:
    if engine == "reference":
        return "reference: slow NumPy in float64"
    if plan.integrated and (series := list(_ever_longer(plan))[:-1]):
        return f"{describe_path(series[0], engine)}, up to variance {reach(series[-1]):.4g}, and general beyond it"
    if cause := obstacle(plan):
        if plan.integrated:
            return f"general: slow NumPy in float64, because of {cause}"
        on_card = bool(_card_from(engine) < math.inf and gpu.torch_card())
        where = f" on the GPU{'' if engine == 'gpu' else ' once the job is large'}" if on_card else ""
        return f"general: the dense engine{where}, because of {cause}"
    on_card, (_, rest) = _on_card(plan, engine), rewritten(plan)
    mixed = "in float32 (float64 where accuracy needs it)"
    if on_card and (engine == "gpu" or card.has_card()):
        where = "'s simulator" if card.simulated() else "" if engine == "gpu" else " once the job is large"
        how = f"strips of planes {mixed}" if rest.body else "one fused pass in float64"
        return f"compiled: {how}, on the GPU{where}"
    planes = "displacement planes" if rest.pooled else "one plane per pair"
    how = f"{planes} {mixed}" if rest.body else "one matrix product and one fused pass in float64"
    return f"compiled: {how}, {host().vector_bits}-bit SIMD"


def _on_card(plan: Plan, engine: str) -> bool:
    if engine == "gpu":
        card.require_card()
        return True
    # For vectors, the copies to the card cost about as much as the CPU's entries.
    return engine == "auto" and card.auto_may_use_card() and bool(rewritten(plan)[1].body)


@lru_cache(maxsize=32)
def compiled_evaluator(
    plan: Plan,
    tangent: bool,
    vector_bits: int,
    launch: card.Launch | None = None,
    *,
    insist: bool = True,
    slopes: bool = False,
) -> Evaluator:
    """With a `launch` the pairs go to the card. Each sample's variances, and an image's head, stay with the CPU."""
    leading, rest = rewritten(plan)
    scale = 1.0 if rest.body else 1 / rest.channels
    head = CpuHead(rest.head, vector_bits, tangent=tangent, carries_ntk=tangent and bool(rest.body), scale=scale)
    inner: Evaluator
    if rest.body:
        check_size(rest)
        recorder = CpuRecorder(body := Body(rest, tangent), vector_bits)
        inner = ImageEvaluator(rest, body, recorder, CpuPairs(body, vector_bits), head)
        if launch and slopes:
            inner = CheckedGradients(rest, inner, GpuPairs(body, launch), insist)
        elif launch:
            on_card = ImageEvaluator(rest, body, recorder, GpuPairs(body, launch), head)
            inner = CheckedEvaluator(on_card, inner, body.planes.elements, insist)
    else:
        inner = VectorEvaluator(rest, tangent, head)
        if launch:
            inner = CheckedEvaluator(GpuVectorEvaluator(rest, tangent, head, launch), inner, 0, insist)
    return _WithInputSteps(inner, plan, leading) if leading else inner


if hasattr(os, "register_at_fork"):  # an evaluator's lock may be held by a thread that the child does not have
    os.register_at_fork(after_in_child=compiled_evaluator.cache_clear)


@lru_cache(maxsize=16)
def head_on_cpu(steps: tuple[Step, ...], tangent: bool) -> tuple[Head, Guard]:
    """For covariances that another kernel has made."""
    check_depth(plan := Plan((1, 1), 1, (), steps))
    head = CpuHead(steps, host().vector_bits, tangent=tangent, carries_ntk=False, scale=1.0)
    return head, Guard(plan, tangent, compiled=True)


class _WithInputSteps(Wrapping[Ready]):
    def __init__(self, inner: Evaluator[Ready], plan: Plan, steps: tuple[Pool | Collapse, ...]) -> None:
        super().__init__(inner)
        self._plan, self._steps = plan, steps
        self._values = plan.positions * plan.channels

    def working_bytes(self, side: int, values: float | None = None) -> int:
        pools = self._steps != (Collapse(all_pairs=False),)
        return self.inner.working_bytes(side) + pools * 24 * side * self._values

    def prepare(self, x: Block) -> Ready:
        return self.inner.prepare(after_leading_steps(NUMPY, self._plan, self._steps, np.asarray(x, np.float64)))
