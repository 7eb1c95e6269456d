"""The check that the card agrees with the CPU, and the way back if it does not."""

import logging
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import numpy as np

from widelimit._util.arguments import argument
from widelimit._util.checks import Array
from widelimit._util.errors import AccuracyError
from widelimit._util.progress import Advance
from widelimit.engines.compiled.images import ImageEvaluator, Images, Pairs, Slopes
from widelimit.engines.evaluator import Evaluator, Ready, Wrapping
from widelimit.engines.gpu import card
from widelimit.networks.plan import Plan

_log = logging.getLogger(__name__)
_CHECKED_ENTRIES = 4
_TOLERANCE = 1e-4  # of √(k(x, x) k(x', x')); the engines themselves differ by a tenth of that at most
_SLOPE_TOLERANCE = 1e-2  # of the largest; close to a kink, float32's slopes have only three digits
_BACKWARD_COST = 4  # in forward passes
_ELEMENTS_WORTH_COMPILING = 2e11  # about half a minute of the CPU engine on two cores
_TILE_BYTES = 6_000_000_000  # the card waits while the CPU prepares each tile, so tiles must be large

Result = TypeVar("Result")


class _Trial:
    """Unless it must `insist`, the card waits for a job that repays compiling, and any failure goes back to the CPU."""

    def __init__(self, pair_cost: int, insist: bool) -> None:
        self._pair_cost, self._insist, self._failed, self._work = pair_cost, insist, False, 0
        self._checked: set[object] = set()  # of its generated programs

    def run(self, wanted: Array, on_card: Callable[[], Result], on_cpu: Callable[[], Result], cost: int = 1) -> Result:
        self._work += int(np.count_nonzero(wanted)) * cost * self._pair_cost
        if self._insist:
            return on_card()
        if self._work >= _ELEMENTS_WORTH_COMPILING and not self._failed and card.has_card():
            try:
                card.require_card()
                return on_card()
            except Exception as error:  # from the driver, the compiler or the check
                self._failed = True
                _log.warning("The GPU failed, so the CPU computes this kernel. %s", error)
        return on_cpu()

    def check(self, program: object, made: Array, compare: Callable[[Array], tuple[Array, Array, Array]]) -> None:
        """Once for each program. For a few of the pairs `made`, `compare` gives both results and their bound."""
        if program not in self._checked and len(entries := np.flatnonzero(made)):
            sample = np.zeros(made.shape, bool)
            sample.flat[entries[np.linspace(0, len(entries) - 1, _CHECKED_ENTRIES).astype(int)]] = True
            found, expected, bound = compare(sample)
            if (wrong := np.isfinite(expected) & ~(np.abs(found - expected) <= bound)).any():
                raise AccuracyError(
                    f"The GPU computes {found[wrong][0]:.8g} where the CPU computes {expected[wrong][0]:.8g}. Use "
                    f"{argument('engine', 'cpu')}, and please report this with the name of your card."
                )
            self._checked.add(program)


class CheckedEvaluator(Wrapping[Ready]):
    def __init__(self, on_card: Evaluator[Ready], on_cpu: Evaluator[Ready], pair_cost: int, insist: bool) -> None:
        super().__init__(on_card)
        self._on_cpu, self._trial, self.tile_bytes = on_cpu, _Trial(pair_cost, insist), _TILE_BYTES

    def tile(self, first: Ready, second: Ready, wanted: Array, advance: Advance, out: Array) -> None:
        def compare(sample: Array) -> tuple[Array, Array, Array]:
            self._on_cpu.tile(first, second, sample, lambda entries: None, expected := np.empty(sample.shape))
            bound = _TOLERANCE * np.outer(np.sqrt(first.diagonal), np.sqrt(second.diagonal))
            return out[sample], expected[sample], bound[sample]

        def on_card() -> None:
            for program, made in enumerate(self.inner.tile(first, second, wanted, advance, out) or ()):
                self._trial.check(program, made, compare)

        on_cpu = partial(self._on_cpu.tile, first, second, wanted, advance, out)
        self._trial.run(wanted, on_card, on_cpu)


class CheckedGradients(ImageEvaluator):
    """The same for both directions of a gradient. It has a trial of its own, as it needs other code and more memory."""

    tile_bytes = _TILE_BYTES

    def __init__(self, plan: Plan, on_cpu: ImageEvaluator, pairs: Pairs, insist: bool) -> None:
        super().__init__(plan, on_cpu.body, on_cpu.recorder, pairs, on_cpu.head)
        self._on_cpu, self._trial = on_cpu, _Trial(self.body.planes.elements, insist)

    def backward_bytes(self, side: int) -> int:
        return max(super().backward_bytes(side), self._on_cpu.backward_bytes(side)) + 32 * side * self.body.size

    def pair_ends(self, first: Images, second: Images, wanted: Array, advance: Advance) -> tuple[Array, Array]:
        def compare(ends: Array, sample: Array) -> tuple[Array, Array, Array]:
            expected, _ = self._on_cpu.pair_ends(first, second, sample, lambda entries: None)
            (rows, columns), used = np.nonzero(sample), slice(1 + self.body.tangent)
            left, right = (np.sqrt(np.abs(one.own()[0][used, at])) for one, at in ((first, rows), (second, columns)))
            return ends[used, sample], expected[used, sample], _TOLERANCE * left * right

        def on_card() -> tuple[Array, Array]:
            ends, trusted = ImageEvaluator.pair_ends(self, first, second, wanted, advance)
            for bits, made in ((32, trusted), (64, wanted & ~trusted)):
                self._trial.check(bits, made, partial(compare, ends))
            return ends, trusted

        on_cpu = partial(self._on_cpu.pair_ends, first, second, wanted, advance)
        return self._trial.run(wanted, on_card, on_cpu)

    def run_back(self, first: Array, second: Array, seeds: Array, slopes: Slopes) -> None:
        def alone(pairs: Pairs, seeds: Array) -> Slopes:
            """Apart from the totals, which a card that fails half way must leave as they were."""
            found = Slopes(*(None if one is None else np.zeros_like(one) for one in slopes))
            pairs.run_back(first, second, seeds, found)
            return found

        def comparable(pairs: Pairs, sample: Array) -> Array:
            """Times their own variables, all slopes have the units of the result."""
            found, rows = alone(pairs, np.stack([1.0 * sample] * 2)), (sample.any(axis=1), sample.any(axis=0), ...)
            parts = zip(found, (first, second, self.body.settings), rows, strict=True)
            return np.concatenate([(slope[at] * x[at]).ravel() for slope, x, at in parts if slope is not None])

        def compare(sample: Array) -> tuple[Array, Array, Array]:
            found, expected = (comparable(pairs, sample) for pairs in (self.pairs, self._on_cpu.pairs))
            return found, expected, _SLOPE_TOLERANCE * np.abs(expected).max(initial=0, where=np.isfinite(expected))

        def on_card() -> Slopes:
            self._trial.check((first.itemsize, *(one is None for one in slopes)), chosen, compare)
            return alone(self.pairs, seeds)

        if (chosen := np.logical_or(*seeds)).any():
            found = self._trial.run(chosen, on_card, partial(alone, self._on_cpu.pairs, seeds), _BACKWARD_COST)
            for total, part in zip(slopes, found, strict=True):
                if total is not None:
                    total += part
