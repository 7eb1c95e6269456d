"""The plan: a network for one input shape, as the few primitives that engines know.

Every image is two-dimensional here. A sequence is an image of height 1.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol, TypeAlias

from widelimit._util.checks import Array
from widelimit.networks.maths import NUMPY, Maths, Summary, Term


@dataclass(frozen=True)
class Window:
    """Along one axis, output t is the mean of the `size` inputs from t · stride − before."""

    size: int
    stride: int
    before: int
    inputs: int
    outputs: int
    circular: bool = False

    @property
    def after(self) -> int:
        """The padding at the far end. It is negative where inputs are dropped."""
        return (self.outputs - 1) * self.stride + self.size - self.before - self.inputs


Windows: TypeAlias = tuple[Window, Window]


@dataclass(frozen=True)
class Affine:
    """Fresh weights: a convolution if it has windows, and otherwise dense."""

    w_var: float
    b_var: float
    windows: Windows | None = None

    def apply(self, cov: Term, ntk: Term | None) -> tuple[Term, Term | None]:
        """The rule for Σ and Θ, once the engine has averaged both over the windows. Θ is None for the NNGP."""
        cov = self.w_var * cov + self.b_var
        return cov, None if ntk is None else self.w_var * ntk + cov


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


class Formulas(Protocol):
    """What engines know of an activation."""

    _kinked: ClassVar[bool]
    _homogeneous: ClassVar[bool]
    _integrated: ClassVar[bool]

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
        return Slopes(1.0 * (var > 0))

    def summarize(self, xp: Maths, var: Term) -> Summary:
        return (xp.reciprocal(xp.sqrt(var)),)

    def apply(self, xp: Maths, cov: Term, ntk: Term | None, first: Summary, second: Summary) -> tuple[Term, Term]:
        return cov * first[0] * second[0], None if ntk is None else ntk * first[0] * second[0]


@dataclass(frozen=True)
class Average:
    """A pool: the mean over windows of one image and, separately, of the other."""

    windows: Windows


@dataclass(frozen=True)
class Collapse:
    """The end of the spatial axes: the mean over all pairs of positions, or (flattening) over equal positions."""

    all_pairs: bool


@dataclass(frozen=True)
class Sum:
    """The input plus a branch that keeps its shape and ends in fresh weights."""

    branch: tuple["Step", ...]


Nonlinear: TypeAlias = Pointwise | Normalize
# Every dispatch on a step ends in `assert_never`, so mypy lists the places that a new primitive needs.
Step: TypeAlias = Affine | Scale | Pointwise | Normalize | Average | Collapse | Sum


@dataclass(frozen=True)
class Plan:
    """`body` takes images to vectors and ends in a Collapse; for vector inputs it is empty. `head` follows it."""

    image: tuple[int, int]
    channels: int
    body: tuple[Step, ...]
    head: tuple[Step, ...]

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.body + self.head

    @property
    def pooled(self) -> bool:
        """Whether different positions of the two images ever meet."""
        pools = (window.size > 1 for step in self.body if isinstance(step, Average) for window in step.windows)
        return any(pools) or Collapse(all_pairs=True) in self.body


def walk(steps: Iterable[Step]) -> Iterator[Step]:
    """Every step but the sums, in the order in which they run."""
    for step in steps:
        if isinstance(step, Sum):
            yield from walk(step.branch)
        else:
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
    return isinstance(step, Pointwise) and summary_size(step) > 2
