"""The plan: a network for one input shape, as the few primitives that engines know.

Every image has two axes here, or three if it is a volume. A sequence, or a graph's nodes, is an image of height 1.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple, Protocol, TypeAlias

from widelimit._util.checks import Array
from widelimit.networks.geometry import Taps, Window
from widelimit.networks.maths import NUMPY, Maths, Summary, Term

Windows: TypeAlias = tuple[Window, ...]  # one for each axis
How: TypeAlias = Literal["sum", "product", "concat"]


@dataclass(frozen=True)
class Affine:
    """Fresh weights: a convolution if it has windows, and otherwise dense."""

    w_var: float
    b_var: float
    windows: Windows | None = None
    fan_in: float | None = None  # only under the standard parametrization, where it scales the weights' part of Θ
    biases: int = 0  # under that parametrization, 1 if it has a bias, which then adds 1 to Θ

    def apply(self, cov: Term, ntk: Term | None) -> tuple[Term, Term | None]:
        """The rule for Σ and Θ, once the engine has averaged both over the windows. Θ is None for the NNGP."""
        after = self.w_var * cov + self.b_var
        if ntk is None:
            return after, None
        return after, self.w_var * ntk + (after if self.fan_in is None else self.fan_in * cov + self.biases)


@dataclass(frozen=True)
class Scale:
    """Σ and Θ times a number."""

    factor: float

    def apply(self, cov: Term, ntk: Term | None) -> tuple[Term, Term | None]:
        scaled = self.factor * cov
        return scaled, None if ntk is None else scaled if ntk is cov else self.factor * ntk


class Slopes(NamedTuple):
    """What a step does to small relative errors, at an input paired with a parallel copy."""

    var: Array  # after the step
    cov: Term = 1.0  # of the new Σ, for one in Σ
    variance: Term = 1.0  # of the new variance, for one in the variance
    bend: Term = 0.0  # of E σ'σ', for one in Σ
    kink: float = 0.0  # of E σ'σ', for one in the angle
    jump: bool = False  # the new Σ has the square root of the error in Σ, times `cov`
    errors: tuple[float, float] = (0.0, 0.0)  # of the new Σ and of E σ'σ', if the formulas only stand in for others


class Formulas(Protocol):
    """What engines know of an activation."""

    _kinked: ClassVar[bool]
    _homogeneous: ClassVar[bool]
    _integrated: ClassVar[bool]
    _expands: ClassVar[bool]
    _interleaves: ClassVar[bool]

    def _summarize(self, xp: Maths, var: Term) -> Summary: ...
    def _expectations(self, xp: Maths, cov: Term, first: Summary, second: Summary) -> tuple[Term, Term]: ...
    def _covariance(self, xp: Maths, cov: Term, first: Summary, second: Summary) -> Term: ...
    def _slopes(self, var: Array) -> Slopes: ...


@dataclass(frozen=True)
class Pointwise:
    activation: Formulas

    def slopes(self, var: Array) -> Slopes:
        return self.activation._slopes(var)

    def summarize(self, xp: Maths, var: Term) -> Summary:
        return self.activation._summarize(xp, var)

    def apply(self, xp: Maths, cov: Term, ntk: Term | None, first: Summary, second: Summary) -> tuple[Term, Term]:
        if ntk is None:
            return self.activation._covariance(xp, cov, first, second), None
        value, derivative = self.activation._expectations(xp, cov, first, second)
        return value, ntk * derivative


@dataclass(frozen=True)
class Normalize:
    def slopes(self, var: Array) -> Slopes:
        return Slopes(1.0 * (var > 0), variance=0.0)

    def summarize(self, xp: Maths, var: Term) -> Summary:
        return (xp.reciprocal(xp.sqrt(var)),)

    def apply(self, xp: Maths, cov: Term, ntk: Term | None, first: Summary, second: Summary) -> tuple[Term, Term]:
        cosine = cov * first[0] * second[0]
        return cosine, None if ntk is None else cosine if ntk is cov else ntk * first[0] * second[0]


@dataclass(frozen=True)
class Average:
    """A pool: the mean over windows of one image and, separately, of the other."""

    windows: Windows


@dataclass(frozen=True)
class Collapse:
    """The end of the spatial axes: the mean over all pairs of positions, or (flattening) over equal positions."""

    all_pairs: bool


@dataclass(frozen=True)
class Resample:
    """A linear map along each axis of one image and, separately, of the other."""

    maps: tuple[Taps, ...]


@dataclass(frozen=True)
class Attend:
    """Each sample mixes its positions by the softmax of `sharpness` times its own Σ."""

    sharpness: float
    causal: bool


@dataclass(frozen=True)
class Gather:
    """Each graph mixes its nodes by its own adjacency matrix."""

    normalize: str | None
    self_loops: bool


@dataclass(frozen=True)
class Mask:
    """Only equal positions stay related. In `apply`, `same` is 1 there and 0 elsewhere."""

    def apply(self, cov: Term, ntk: Term | None, same: Term) -> tuple[Term, Term | None]:
        return Scale(same).apply(cov, ntk)


@dataclass(frozen=True)
class Shift:
    """A fresh vector is added to each position. With `unit_gradient`, its scale is not part of the forward pass."""

    var: float
    unit_gradient: bool

    def apply(self, cov: Term, ntk: Term | None, same: Term) -> tuple[Term, Term | None]:
        after = cov + self.var * same
        if ntk is cov and not self.unit_gradient:
            return after, after
        return after, None if ntk is None else ntk + (same if self.unit_gradient else self.var * same)


@dataclass(frozen=True)
class Drop:
    """Dropout. It changes only a sample paired with itself, so for any other pair `same` must be 0."""

    excess: float

    def apply(self, cov: Term, ntk: Term | None, same: Term) -> tuple[Term, Term | None]:
        return Scale(self.excess * same + 1).apply(cov, ntk)


@dataclass(frozen=True)
class Join:
    """Two branches that get the same input. Those of a "concat" end in their shares, and are then summed too."""

    first: tuple["Step", ...]
    second: tuple["Step", ...]
    how: How = "sum"


def joined(product: bool, cov1: Term, ntk1: Term | None, cov2: Term, ntk2: Term | None) -> tuple[Term, Term | None]:
    cov = cov1 * cov2 if product else cov1 + cov2
    if ntk1 is None or ntk2 is None:
        return cov, None
    return cov, ntk1 * cov2 + cov1 * ntk2 if product else ntk2 + ntk1


Nonlinear: TypeAlias = Pointwise | Normalize
Diagonal: TypeAlias = Mask | Shift | Drop
Adaptive: TypeAlias = Attend | Gather
# Every dispatch on a step ends in `assert_never`, so mypy lists the places that a new primitive needs.
Step: TypeAlias = Affine | Scale | Nonlinear | Diagonal | Average | Resample | Adaptive | Collapse | Join


@dataclass(frozen=True)
class Plan:
    """`body` takes images to vectors; for vector inputs it is empty. `head` follows it.

    The plans of one network for two shapes have the same kinds of step, so that they can be run side by side.
    """

    image: tuple[int, ...]
    channels: int
    body: tuple[Step, ...]
    head: tuple[Step, ...]
    vocabulary: int = 0  # if the inputs are tokens, whose first Σ is 1 where they are equal
    kept: int = 0  # the positions that are left at the end, if the result is not a vector
    flattened: tuple[tuple[str, tuple[int, ...]], ...] = field(default=(), compare=False)  # by which layer, and what

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.body + self.head

    @cached_property
    def pooled(self) -> bool:
        """Whether different positions of the two images ever meet."""
        return bool(self.kept) or any(map(_relates_positions, walk(self.body)))

    @cached_property
    def positions(self) -> int:
        """The most that a sample has at any step."""
        maps = (axis_maps(step) for step in walk(self.body) if isinstance(step, Affine | Average | Resample))
        return max(
            [math.prod(self.image), *(math.prod(max(axis.inputs, axis.outputs) for axis in one) for one in maps)]
        )

    @property
    def integrated(self) -> bool:
        """Whether an activation has no closed form."""
        return any(map(is_integrated, walk(self.steps)))

    @cached_property
    def needs_edges(self) -> bool:
        return any(isinstance(step, Gather) for step in walk(self.body))


def _relates_positions(step: Step) -> bool:
    if isinstance(step, Average | Resample):
        return any(axis.size > 1 for axis in axis_maps(step))
    return isinstance(step, Adaptive) or (isinstance(step, Collapse) and step.all_pairs)


def axis_maps(step: Affine | Average | Resample) -> tuple[Window | Taps, ...]:
    return step.maps if isinstance(step, Resample) else step.windows or ()


def walk(steps: Iterable[Step], *, joins: bool = False) -> Iterator[Step]:
    """Every step, in the order in which they run. A join comes after its branches, and only if it is asked for."""
    for step in steps:
        if isinstance(step, Join):
            yield from walk(step.first + step.second, joins=joins)
        if joins or not isinstance(step, Join):
            yield step


def nonlinear_steps(steps: Iterable[Step]) -> list[Nonlinear]:
    return [step for step in walk(steps) if isinstance(step, Nonlinear)]


def summary_size(step: Nonlinear) -> int:
    return len(step.summarize(NUMPY, 1.0))


def is_kinked(step: object) -> bool:
    return isinstance(step, Pointwise) and step.activation._kinked


def is_integrated(step: Step) -> bool:
    return isinstance(step, Pointwise) and step.activation._integrated


def is_long(step: object) -> bool:
    """Whether its formula has so many terms that interleaving copies of it would only slow the compiler."""
    return isinstance(step, Pointwise) and not step.activation._interleaves and summary_size(step) > 2
