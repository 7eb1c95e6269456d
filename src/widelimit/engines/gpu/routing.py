"""Whether a plan runs on the card, and the check that the card agrees with the CPU."""

import logging
import os
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

import numpy as np

from widelimit._llvm.machine import host
from widelimit._util.checks import Array
from widelimit._util.errors import AccuracyError, WidelimitError
from widelimit._util.extras import require_extra
from widelimit._util.gpu import driver, has_card, require_compilable_card
from widelimit._util.progress import Advance
from widelimit.engines.cpu import routing as cpu
from widelimit.engines.cpu.limits import too_long_to_compile
from widelimit.engines.gpu import card
from widelimit.engines.gpu.images import GpuImageEvaluator
from widelimit.engines.gpu.vectors import GpuVectorEvaluator
from widelimit.engines.tiling import Evaluator
from widelimit.networks.plan import Plan

_log = logging.getLogger(__name__)
_CHECKED_ENTRIES = 4
_TOLERANCE = 1e-4  # of √(k(x, x) k(x', x')); the engines themselves differ by a tenth of that at most
_ELEMENTS_WORTH_COMPILING = 2e11  # about half a minute of the CPU engine on two cores
_USUAL = card.Launch()


def require_card() -> None:
    if not (has_card() or card.simulated()):
        raise WidelimitError(
            'The engine "gpu" needs an NVIDIA GPU and its driver, and none was found. Use "cpu" or "auto".'
        )
    require_extra("gpu", "numba_cuda")
    _require_recent_card()


def _require_recent_card() -> None:
    if not card.simulated():
        require_compilable_card()


def auto_may_use_card() -> bool:
    return driver() is not None and not card.simulated() and find_spec("numba_cuda") is not None


def _stays_on_cpu(plan: Plan) -> bool:
    return bool(cpu.obstacle(plan)) or (not cpu.after_input_steps(plan).body and too_long_to_compile(plan, loops=False))


def describe_path(plan: Plan, *, insist: bool) -> str:
    rest = cpu.after_input_steps(plan)
    if _stays_on_cpu(plan) or not (insist or (rest.body and has_card())):
        return cpu.describe_path(plan)
    where = "the GPU's simulator" if card.simulated() else "the GPU" if insist else "the GPU once the job is large"
    how = "strips of planes in float32 (float64 where accuracy needs it)" if rest.body else "one fused pass in float64"
    return f"compiled: {how}, on {where}"


@lru_cache(maxsize=32)
def gpu_evaluator(plan: Plan, tangent: bool, *, insist: bool, settings: card.Launch = _USUAL) -> Evaluator:
    """Unless it must `insist`, the card waits for a job that repays compiling, and any failure goes back to the CPU."""
    rest = cpu.after_input_steps(plan)
    if _stays_on_cpu(plan) or not (insist or rest.body):
        return cpu.cpu_evaluator(plan, tangent=tangent)
    on_cpu: Any = cpu.compiled_evaluator(rest, host().vector_bits, tangent)
    on_card = GpuImageEvaluator(on_cpu, settings) if rest.body else GpuVectorEvaluator(on_cpu, rest, tangent, settings)
    return cpu.with_input_steps(plan, CheckedEvaluator(on_card, insist))


if hasattr(os, "register_at_fork"):  # an evaluator's lock may be held by a thread that the child does not have
    os.register_at_fork(after_in_child=gpu_evaluator.cache_clear)


class CheckedEvaluator:
    tile_bytes = 6_000_000_000  # the card waits while the CPU prepares each tile's images, so tiles must be large

    def __init__(self, on_card: GpuImageEvaluator | GpuVectorEvaluator, insist: bool) -> None:
        self.on_card, self._insist, self._failed, self._work = on_card, insist, False, 0
        self._checked: set[int] = set()  # of its generated programs
        self.largest_tile = on_card.largest_tile

    def working_bytes(self, side: int) -> int:
        return self.on_card.working_bytes(side)

    def prepare(self, x: Array) -> Any:
        return self.on_card.prepare(x)

    def tile(self, first: Any, second: Any, wanted: Array, advance: Advance, out: Array) -> None:
        self._work += int(np.count_nonzero(wanted)) * self.on_card.pair_cost
        if self._insist:
            return self._checked_tile(first, second, wanted, advance, out)
        if self._work >= _ELEMENTS_WORTH_COMPILING and not self._failed and has_card():
            try:
                _require_recent_card()
                return self._checked_tile(first, second, wanted, advance, out)
            except Exception as error:  # from the driver, the compiler or the check
                self._failed = True
                _log.warning("The GPU failed, so the CPU computes this kernel. %s", error)
        return self.on_card.cpu.tile(first, second, wanted, advance, out)

    def _checked_tile(self, first: Any, second: Any, wanted: Array, advance: Advance, out: Array) -> None:
        for program, made in enumerate(self.on_card.compute(first, second, wanted, advance, out)):
            if program not in self._checked and len(entries := np.flatnonzero(made)):
                sample, expected = np.zeros(made.shape, bool), np.empty(made.shape)
                sample.flat[entries[np.linspace(0, len(entries) - 1, _CHECKED_ENTRIES).astype(int)]] = True
                self.on_card.cpu.tile(first, second, sample, lambda entries: None, expected)
                bound = _TOLERANCE * np.outer(np.sqrt(first.diagonal), np.sqrt(second.diagonal))
                if (wrong := sample & np.isfinite(expected) & ~(np.abs(out - expected) <= bound)).any():
                    raise AccuracyError(
                        f"The GPU computes {out[wrong][0]:.8g} where the CPU computes {expected[wrong][0]:.8g}. Use "
                        'engine="cpu", and please report this with the name of your card.'
                    )
                self._checked.add(program)
