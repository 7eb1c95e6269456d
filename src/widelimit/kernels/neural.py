"""The exact kernel of an infinitely wide network."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from numpy.typing import ArrayLike

from widelimit._util.checks import Array, one_of, sample_pair
from widelimit._util.memory import Memory
from widelimit._util.progress import Progress
from widelimit._util.ragged import Ragged, needs_groups
from widelimit.engines.accuracy.sensitivity import stated_precision
from widelimit.engines.by_size import BySize
from widelimit.engines.evaluator import Evaluator
from widelimit.engines.inputs import check_inputs, kept_positions
from widelimit.engines.routing import ENGINES, describe_path, evaluator
from widelimit.engines.tiling import kernel_blocks
from widelimit.kernels.base import digest
from widelimit.kernels.of_network import NetworkKernel
from widelimit.kernels.tiled import TiledKernel
from widelimit.networks.activations import own_values, refuse_elementwise
from widelimit.networks.containers import has_dropout
from widelimit.networks.layers import Layer, check_layer
from widelimit.networks.lowering import lower, outline, sample_shape
from widelimit.networks.plan import Affine, Attend, Average, Plan, Resample, Step, axis_maps, walk

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Kernel(TiledKernel, NetworkKernel):
    """The NTK, E ⟨∇f(x), ∇f(x')⟩, or the NNGP, E f(x) f(x'), of `net` at infinite width, per output unit.

    Inputs are (n, d), or up to three spatial axes and then the channels; or tokens, graphs, or a list of arrays of
    unequal size. Calling it gives the matrix, of shape (n1, n2).

    Args:
        net: A layer or a network. It must end in a vector, except for `spatial`.
        kind: `"ntk"`, which is training every layer, or `"nngp"`, which is training the last one alone.
        engine: `"cpu"` (compiled), `"gpu"` or `"reference"` (plain float64, with nothing to compile). `"auto"` is the
            CPU, or a GPU for large jobs once it has passed a check.
        parametrization: `"ntk"`, or `"standard"` for the NTK of an ordinary module, which grows with the widths.

    Examples:
        >>> import widelimit as wl
        >>> net = wl.Serial(wl.Dense(512), wl.Relu(), wl.Dense(1))
        >>> wl.Kernel(net, kind="ntk")([[1, 0], [0, 1]]).round(4)  # ½, and 1 / 4π at a right angle
        array([[0.5   , 0.0796],
               [0.0796, 0.5   ]])
    """

    net: Layer
    _: KW_ONLY
    kind: str = "ntk"
    engine: str = "auto"
    parametrization: str = "ntk"

    _added: ClassVar = {"parametrization": "ntk"}
    _takes_unequal_sizes = True

    def __post_init__(self) -> None:
        check_layer("net", self.net)
        one_of("kind", self.kind, ("ntk", "nngp"))
        one_of("engine", self.engine, ENGINES)
        one_of("parametrization", self.parametrization, ("ntk", "standard"))

    def __repr__(self) -> str:
        standard = ", parametrization='standard'" * (self.parametrization == "standard")
        return f"{type(self).__qualname__}(net={self.net!r}, kind={self.kind!r}, engine={self.engine!r}{standard})"

    @property
    def precision(self) -> float:
        """The most rounding error of an entry k(x, x'), as a share of the larger of k(x, x) and k(x', x')."""
        return stated_precision(outline(self.net), self.kind == "ntk", compiled=self.engine != "reference")

    def path(self, input_shape: int | Sequence[int]) -> str:
        """How samples of this shape are computed.

        Args:
            input_shape: That of one sample: `d`, or up to three spatial axes and then the channels.

        Returns:
            A line of text, whose first word is "compiled", "general" or "reference".
        """
        return describe_path(self._plan(sample_shape(input_shape)), self.engine)

    def spatial(
        self, x1: ArrayLike, x2: ArrayLike | None = None, *, progress: Progress = None, memory: Memory = None
    ) -> Array:
        """The kernel between all positions, for a network that keeps them.

        Args:
            x1: n1 samples, which all end with P1 positions.
            x2: n2 samples, which all end with P2. The default is `x1`.
            progress: True for a bar, or a function of `(done, total)`.
            memory: The most that the call may allocate, such as `"2GB"`.

        Returns:
            A float64 array of shape (n1, n2, P1, P2), with the positions in row order.
        """
        plan_for = partial(self._plan, keep_positions=True)
        first, second = sample_pair(x1, x2, unequal=True)
        sets = {"x1": first, "x2": first if second is None else second}
        positions1, positions2 = (kept_positions(name, x, plan_for) for name, x in sets.items())
        engine, (first, second) = self._evaluated(plan_for, *sets.values())
        return kernel_blocks(engine, first, second, (positions1, positions2), progress, memory)

    def _torch(self, x1: Any, x2: Any, settings: Mapping[str, Any] | None, memory: Memory) -> "Tensor":
        from widelimit.engines.differentiable.kernel import differentiable_kernel
        from widelimit.engines.differentiable.stand_ins import tracked_network

        refuse_elementwise(self.net, "Kernel.torch")
        net, tracked = tracked_network(self.net, {} if settings is None else settings)
        plan_for = partial(lower, net, standard=self._is_standard)
        return differentiable_kernel(plan_for, tracked, self.kind == "ntk", self.engine, x1, x2, memory)

    @property
    def _allows_card(self) -> bool:  # type: ignore[override]
        return self.engine in ("auto", "gpu")

    @property
    def _has_dropout(self) -> bool:  # type: ignore[override]
        return has_dropout(self.net)

    @property
    def fingerprint(self) -> str:
        """Identifies the kernel as a function, whichever engine computes it."""
        return digest(f"{'standard ' * self._is_standard}{self.kind} {self.net!r} {own_values(self.net)}")

    @property
    def _is_standard(self) -> bool:
        """Σ is the same in both parametrizations."""
        return self.parametrization == "standard" and self.kind == "ntk"

    def _plan(self, input_shape: tuple[int, ...], *, keep_positions: bool = False) -> Plan:
        return lower(self.net, input_shape, standard=self._is_standard, keep_positions=keep_positions)

    def _check_samples(self, name: str, x: Array) -> None:
        check_inputs(name, x, self._plan)

    def _pairs_per_entry(self, example: Array) -> int:
        plan = self._plan(example.shapes[0] if isinstance(example, Ragged) else example.shape[1:])
        return plan.positions ** (1 + plan.pooled)

    def _evaluated(self, plan_for: Callable[[tuple[int, ...]], Plan], *sets: Array) -> tuple[Evaluator, list[Any]]:
        tangent = self.kind == "ntk"
        if not needs_groups(sets[0], sets[-1]):
            return evaluator(plan_for(sets[0].shape[1:]), tangent, self.engine), list(sets)
        ragged = [Ragged.of("x", x) for x in sets]
        return BySize(plan_for, tangent, self.engine, *ragged), ragged

    def _prepared(self, *sets: Array) -> tuple[Evaluator, list[Array]]:
        return self._evaluated(self._plan, *sets)

    def _ignores_mirroring(self, input_shape: tuple[int, ...]) -> bool:
        return all(map(_ignores_mirroring, walk(self._plan(input_shape).body)))


def _ignores_mirroring(step: Step) -> bool:
    if isinstance(step, Affine | Average | Resample) and (maps := axis_maps(step)):
        return maps[-1].is_symmetric
    return not (isinstance(step, Attend) and step.causal)
