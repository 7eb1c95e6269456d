"""Exact fully connected layers on top of any kernel."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import NamedTuple, cast

import numpy as np

from widelimit._util.arguments import argument
from widelimit._util.checks import Array, one_of
from widelimit._util.errors import AccuracyError, ArchitectureError, WidelimitError
from widelimit._util.progress import Advance, Progress, forwarding
from widelimit._util.ragged import Ragged, needs_groups
from widelimit._util.rows import SparseRows, is_sparse
from widelimit.engines.accuracy.guard import Checked, everywhere, nowhere
from widelimit.engines.accuracy.sensitivity import depth_of, stated_precision
from widelimit.engines.evaluator import Evaluator
from widelimit.engines.routing import head_on_cpu
from widelimit.engines.tiling import finite, kernel_matrix
from widelimit.kernels.algebra import CompoundKernel
from widelimit.kernels.base import BaseKernel, KernelLike, digest
from widelimit.kernels.feature_form import FeatureForm
from widelimit.kernels.users import as_kernel
from widelimit.networks.activations import own_values
from widelimit.networks.containers import has_dropout
from widelimit.networks.interface import integrated_name
from widelimit.networks.layers import Layer, check_layer
from widelimit.networks.lowering import lower_head
from widelimit.networks.maths import NUMPY
from widelimit.networks.plan import Affine, is_kinked, walk
from widelimit.networks.settings import settings_of, with_settings

_SHALLOW = 10  # layers, which together magnify the inner kernel's rounding no more than one does


@dataclass(frozen=True)
class Composed(CompoundKernel):
    """The kernel of the fully connected `net`, applied to the features of `kernel`. It starts from Σ = k and Θ = 0.

    It takes the samples that `kernel` takes.

    Args:
        kernel: Any kernel that has a `diag`. It counts as Gaussian, so `net` may begin with an activation.
        net: A layer or a network for vectors. Its activations need a closed form, which `Elu` and `Elementwise` lack.
        kind: `"nngp"`, or `"ntk"`, which is of the parameters of `net` alone and so needs a `Dense`.

    Examples:
        >>> import widelimit as wl
        >>> wl.Composed(wl.Linear(), wl.Rff(1.0))([[0.0]], [[1.0]]).round(4)  # the RBF kernel
        array([[0.6065]])
    """

    kernel: KernelLike
    net: Layer
    _: KW_ONLY
    kind: str = "nngp"

    def __post_init__(self) -> None:
        if not self._has_diagonal:
            raise WidelimitError("Composed needs the kernel to have a method diag(x), which returns each k(x, x).")
        check_layer("net", self.net)
        if name := integrated_name(lower_head(self.net)):
            remedy = "Use another activation, or one Kernel for the whole network."
            raise ArchitectureError(f"{name} has no closed form, which Composed needs. {remedy}")
        one_of("kind", self.kind, ("ntk", "nngp"))
        if not any(isinstance(step, Affine) for step in walk(lower_head(self.net))) and self.kind == "ntk":
            remedy = f"Add one, or use {argument('kind', 'nngp')}."
            raise WidelimitError(f"A net with no Dense has no parameters, so its NTK is 0. {remedy}")

    @property
    def precision(self) -> float:
        """The rounding error of an entry, as a share of the largest entry, unless the inputs are nearly parallel."""
        steps, tangent = lower_head(self.net), self.kind == "ntk"
        inherited = self._inner.precision * (10 if tangent else 1) * max(1, depth_of(steps) / _SHALLOW)
        return max(inherited, stated_precision(steps, tangent, compiled=True))

    @property
    def _inner(self) -> BaseKernel:
        return as_kernel(self.kernel)

    @property
    def _has_dropout(self) -> bool:  # type: ignore[override]
        return has_dropout(self.net) or self._inner._has_dropout

    @property
    def _own_settings(self) -> dict[str, float]:
        return settings_of(self.net)

    def _with_own_settings(self, values: Mapping[str, float]) -> "Composed":
        return replace(self, net=with_settings(self.net, values))

    def _fingerprint_from(self, parts: list[str]) -> str:
        return digest(f"{parts[0]} then {self.kind} {self.net!r}{own_values(self.net) or ''}")

    @property
    def _feature_form(self) -> FeatureForm | None:
        inner = self._inner._feature_form
        return inner and inner.then(self._finish, self._own_diagonal)

    def _compute_matrix(self, x1: Array, x2: Array | None, progress: Progress, memory: int) -> Array:
        if form := self._feature_form:
            return form.matrix(self, x1, x2, progress, memory)
        if x2 is not None and needs_groups(x1, x2):  # or equal values in two shapes would count as one sample
            x1, x2 = (cast(Array, Ragged.of("x", x)) for x in (x1, x2))
        inner = max(memory - 8 * len(x1) * len(x1 if x2 is None else x2), 2) // 2
        return kernel_matrix(_Tiles(self, inner), x1, x2, progress, max(memory - inner, 1))

    def _compute_diagonal(self, x: Array, progress: Progress, memory: int) -> Array:
        return self._own_diagonal(self._inner_diagonal(x, progress, memory))

    def _inner_diagonal(self, x: Array, progress: Progress, memory: int) -> Array:
        if (values := self._inner._diagonal(x, progress, memory)).min() < 0:
            raise WidelimitError("The kernel's diag must return a number of at least 0 for each sample.")
        return values

    def _checked(self, var: Array) -> Checked:
        """A sample of one value stands for each variance."""
        head, guard = head_on_cpu(lower_head(self.net), self.kind == "ntk")
        with np.errstate(all="ignore"):
            return guard.checked(np.sqrt(var, dtype=np.float64)[:, None], head.own(var))

    def _own_diagonal(self, var: Array) -> Array:
        return finite(self._checked(var).diagonal)

    def _finish(self, cov: Array, var1: Array, var2: Array, wanted: Array | None = None) -> None:
        """More digits cannot undo the inner kernel's rounding. So a pair may lose half of them, or is refused."""
        head, _ = head_on_cpu(steps := lower_head(self.net), self.kind == "ntk")
        rounding, depth = max(self._inner.precision, NUMPY.rounding), depth_of(steps)
        first, second = self._checked(var1), self._checked(var2)
        limits = rounding, math.sqrt(rounding) * depth
        gaps = [
            np.where(found.fragile(*limits), found.safe_gaps(*limits, depth), -1)
            for found in (first.sensitivity, second.sensitivity)
        ]
        fragile, equal = max(gap.max() for gap in gaps) > 0, None
        with np.errstate(all="ignore"):
            # Samples that the inner kernel cannot tell apart count as equal.
            if (fragile or has_dropout(self.net)) and wanted is None:
                equal = np.maximum(np.abs(cov - var1[:, None]), np.abs(cov - var2)) <= rounding * var2
                wanted = ~equal
            if self.kind == "ntk" and any(map(is_kinked, walk(steps))):
                # The kink would turn the inner kernel's rounding on parallel inputs into its square root.
                bound = np.outer(np.sqrt(var1), np.sqrt(var2))
                np.copysign(bound, cov, out=cov, where=np.abs(cov) > bound * (1 - self._inner.precision))
            fields = head.fields(first.variances, gaps[0]), head.fields(second.variances, gaps[1])
            wanted = np.broadcast_to(True, cov.shape) if wanted is None else wanted
            doubtful = head.apply(*fields, cov, cov, wanted, everywhere if fragile else nowhere)
        if doubtful is not None:
            finite(np.concatenate([first.diagonal, second.diagonal]))
            raise AccuracyError(
                "The net magnifies the inner kernel's rounding error so much that nearly parallel inputs cannot be "
                "computed. Scale the inputs down, lower w_std or the depth, or use one Kernel for the whole network."
            )
        if equal is not None:
            np.copyto(cov, second.diagonal, where=equal)


class _Block(NamedTuple):
    x: Array
    variances: Array
    diagonal: Array


@dataclass(frozen=True)
class _Tiles(Evaluator[_Block]):
    composed: Composed
    inner_memory: int

    largest_tile = 2048
    takes_sparse = True

    def working_bytes(self, side: int, values: float | None = None) -> int:
        return 30 * side * (side + 100) + int(48 * side * (values or 0))

    def prepare(self, x: Array) -> _Block:
        x = SparseRows(x) if is_sparse(x) else x  # type: ignore[assignment]
        variances = self.composed._inner_diagonal(x, None, self.inner_memory)
        return _Block(x, variances, self.composed._own_diagonal(variances))

    def tile(self, first: _Block, second: _Block, wanted: Array, advance: Advance, out: Array) -> None:
        report, others = forwarding(advance, int(np.count_nonzero(wanted))), None if second is first else second.x
        out[:] = self.composed._inner._matrix(first.x, others, report, self.inner_memory)
        self.composed._finish(out, first.variances, second.variances, wanted)
        report(1, 1)
