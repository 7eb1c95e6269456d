"""The exact kernel of an infinitely wide network."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from widelimit._util.checks import one_of
from widelimit.engines.accuracy.sensitivity import stated_precision
from widelimit.engines.evaluator import Evaluator
from widelimit.engines.routing import ENGINES, describe_path, evaluator
from widelimit.kernels.base import digest
from widelimit.kernels.tiled import TiledKernel
from widelimit.networks.activations import Elementwise
from widelimit.networks.layers import Layer, check_layer, leaves
from widelimit.networks.lowering import lower, outline
from widelimit.networks.plan import Affine, Average, walk

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Kernel(TiledKernel):
    """The NTK, E ⟨∇f(x), ∇f(x')⟩, or the NNGP, E f(x) f(x'), of `net` at infinite width, per output unit.

    Inputs are (n, d), (n, length, channels) or (n, height, width, channels). `engine` is "cpu" (compiled), "gpu"
    or "reference" (plain float64). "auto" is the CPU, or a GPU for large convolutional jobs once it has passed a check.

    >>> from widelimit import Dense, Relu, Serial
    >>> Kernel(Serial(Dense(512), Relu(), Dense(1)), kind="ntk")([[1, 0], [0, 1]]).round(4)
    array([[0.5   , 0.0796],
           [0.0796, 0.5   ]])
    """

    net: Layer
    _: KW_ONLY
    kind: str = "ntk"
    engine: str = "auto"

    def __post_init__(self) -> None:
        check_layer("net", self.net)
        one_of("kind", self.kind, ("ntk", "nngp"))
        one_of("engine", self.engine, ENGINES)

    @property
    def precision(self) -> float:
        """The most rounding error of an entry k(x, x'), as a share of the larger of k(x, x) and k(x', x')."""
        return stated_precision(outline(self.net), self.kind == "ntk", compiled=self.engine != "reference")

    def path(self, input_shape: int | Sequence[int]) -> str:
        """How samples of this shape are computed. The first word is "compiled", "general" or "reference"."""
        return describe_path(lower(self.net, input_shape), self.engine)

    def torch(self, x1: Any, x2: Any = None) -> "Tensor":
        """The same matrix as a float64 tensor that is differentiable in both inputs, also where they are equal.

        It runs the reference engine's code in PyTorch, on the inputs' device.
        """
        from widelimit.engines.differentiable import differentiable_kernel

        return differentiable_kernel(self.net, self.kind == "ntk", x1, x2)

    @property
    def _allows_card(self) -> bool:  # type: ignore[override]
        return self.engine in ("auto", "gpu")

    @property
    def fingerprint(self) -> str:
        """Identifies the kernel as a function, whichever engine computes it."""
        # Python code has no lasting name, so a user's own activation is known by its values as well.
        probe = np.sinh(np.linspace(-12, 12, 601))
        own = [layer for layer in leaves(self.net) if isinstance(layer, Elementwise)]
        functions = [function for layer in own for function in (layer.function, layer.derivative)]
        with np.errstate(all="ignore"):
            values = [np.asarray(function(probe.copy())).tolist() for function in functions]
        return digest(f"{self.kind} {self.net!r} {values}")

    def _evaluator(self, input_shape: tuple[int, ...]) -> Evaluator:
        return evaluator(lower(self.net, input_shape), self.kind == "ntk", self.engine)

    def _ignores_mirroring(self, input_shape: tuple[int, ...]) -> bool:
        steps = (step for step in walk(lower(self.net, input_shape).body) if isinstance(step, Affine | Average))
        return all(step.windows[1].before == step.windows[1].after for step in steps if step.windows)
