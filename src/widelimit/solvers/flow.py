"""Gradient flow: training in continuous time, which needs no inverse and so works for singular K."""

import math
from dataclasses import KW_ONLY, dataclass

import numpy as np
from scipy.linalg import expm

from widelimit._util.checks import Array, one_of, real_number
from widelimit._util.memory import require
from widelimit.solvers.descent import WORKING_VECTORS
from widelimit.solvers.lanczos import Krylov, krylov_bytes
from widelimit.solvers.spectrum import Spectrum, eigh_bytes, eigh_flops
from widelimit.solvers.system import Attempt, Cost, Solver, System, SystemSizes

_LARGEST_AUTOMATIC_EIGH = 4000
_LARGEST_KRYLOV_BASIS = 6000
_LANCZOS_TOLERANCE = 1e-10


@dataclass(frozen=True)
class GradientFlow(Solver):
    """α = A⁻¹(I − e^(−rate · time · A)) y with A = K + λI: gradient descent on ½‖f(X) − y‖², from f = 0.

    A solution is `converged` if it is that α accurately, whatever its residual.

    Args:
        time: How long it trains. At infinite time it gives the pseudo-inverse's solution.
        rate: The learning rate.
        method: "eigh", "expm" (a block matrix exponential) or "lanczos", which needs only products with K. "auto"
            chooses by size and memory.

    Examples:
        >>> import numpy as np, widelimit as wl
        >>> K = np.array([[2.0, 1.0], [1.0, 2.0]])
        >>> (K @ wl.solve(K, [1, 0], solver=wl.GradientFlow(1.0)).coef).round(4)  # (I − e^(−K)) y
        array([0.7912, 0.159 ])
    """

    time: float = math.inf
    _: KW_ONLY
    rate: float = 1.0
    method: str = "auto"

    def __post_init__(self) -> None:
        forever = isinstance(self.time, float) and self.time == math.inf
        self._set(time=math.inf if forever else real_number("time", self.time, minimum=0))
        self._set(rate=real_number("rate", self.rate, positive=True))
        one_of("method", self.method, ("auto", "eigh", "expm", "lanczos"))

    def _method(self, sizes: SystemSizes) -> str:
        small = sizes.size <= _LARGEST_AUTOMATIC_EIGH and eigh_bytes(sizes.size) <= sizes.memory
        return self.method if self.method != "auto" else "eigh" if small else "lanczos"

    def _cost(self, sizes: SystemSizes, columns: int) -> Cost:
        if (method := self._method(sizes)) == "lanczos":
            return sizes.iterating(columns, _krylov_basis(sizes, columns)[1])
        needed = eigh_bytes(sizes.size) if method == "eigh" else 3 * eigh_bytes(sizes.size + columns)
        job = f"The gradient flow of {sizes.size:,} rows by {method}"
        require(needed, sizes.memory, job, 'Allow more memory, or use the method "lanczos".')
        return Cost(eigh_flops(sizes.size), needed)

    def _solve(self, system: System, y: Array) -> Attempt:
        method = {"eigh": _by_eigh, "expm": _by_expm, "lanczos": _by_lanczos}[self._method(system.sizes)]
        return method(system, y, self.rate * self.time)


def _by_eigh(system: System, y: Array, duration: float) -> Attempt:
    return _filtered(Spectrum.of(system.dense_kernel(), system.noise), system, y, duration)


def _null_gain(system: System, duration: float) -> float:
    """In a null direction the coefficient grows with time. That changes no prediction, until it drowns them all."""
    return 0 if duration == math.inf or (system.predictions_only and duration * system.noise > 1e-6) else duration


def _filtered(spectrum: Spectrum, system: System, y: Array, duration: float) -> Attempt:
    inverse = spectrum.inverse_values(system.ridge)
    if duration == math.inf:
        return Attempt(spectrum.apply(inverse, y), [], singular=not inverse.all())
    gains = -np.expm1(-duration * (spectrum.values + system.ridge)) * inverse
    return Attempt(spectrum.apply(np.where(inverse > 0, gains, _null_gain(system, duration)), y), [])


def _by_expm(system: System, y: Array, duration: float) -> Attempt:
    scale = float(np.abs(system.gram._diagonal()).sum()) + system.ridge or 1.0
    matrix = (system.dense_kernel() + system.ridge * np.eye(system.size)) / scale
    noise = max(system.noise / scale, 1e-15)
    stuck = np.zeros_like(y)
    if system.may_be_singular and duration * system.noise > 1e-12:
        # Over a long time, the rounding errors of null directions would swamp the rest. Set those directions aside.
        null = _null_projector(matrix, noise)
        stuck, matrix = null @ y, matrix + null
    # After this long, every other direction has converged.
    span = min(duration * scale, 50 / max(noise, system.ridge / scale))
    block = np.block([[-span * matrix, y - stuck], [np.zeros((y.shape[1], system.size + y.shape[1]))]])
    coef = span / scale * expm(block)[: system.size, system.size :]
    return Attempt(coef + _null_gain(system, duration) * stuck, [], singular=duration == math.inf and bool(stuck.any()))


def _null_projector(matrix: Array, noise: float) -> Array:
    """e^(−tA) at the time when an eigenvalue of `noise` has decayed to ½, rounded to 0 or 1 by McWeeny's iteration."""
    projector = expm(-math.log(2) / (2 * noise) * (matrix + noise * np.eye(len(matrix))))
    for _ in range(100):
        square = projector @ projector
        settled = np.abs(square - projector).max() < 1e-12
        projector = 3 * square - 2 * square @ projector
        projector = (projector + projector.T) / 2
        if settled:
            break
    return projector * (projector.trace() > 0.5)


def _krylov_basis(sizes: SystemSizes, columns: int) -> tuple[int, int]:
    """The most vectors that it may have, and the bytes that the flow then takes."""
    size, vector_bytes = sizes.size, 8 * WORKING_VECTORS * sizes.size * columns
    least = vector_bytes + 8 * size * min(size, 4 * columns)
    require(least, sizes.memory, f"The gradient flow of {size:,} rows", "Allow more memory, or use fewer samples.")
    capacity = min(size, _LARGEST_KRYLOV_BASIS)
    while (taken := vector_bytes + krylov_bytes(size, capacity)) > sizes.memory:
        if capacity <= columns:
            break
        capacity = capacity * 7 // 8
    return capacity, taken


def _by_lanczos(system: System, y: Array, duration: float) -> Attempt:
    """The flow of K's projection on a growing Krylov space."""
    capacity = _krylov_basis(system.sizes, y.shape[1])[0]
    space, next_check = Krylov(system.gram, y, capacity), 1
    best = Attempt(np.zeros_like(y), [], accurate=space.is_complete)
    while space.can_grow:
        image = space.grow()
        basis, start, used = space.basis, space.last.start, space.last.stop
        if used < next_check and space.can_grow:
            continue
        spectrum = Spectrum.of(space.projected, system.noise)
        small = _filtered(spectrum, system, basis @ y, duration)
        coef, next_check = basis.T @ small.coef, used + max(3 * y.shape[1], used // 5)
        # Rounding limits the accuracy to the condition number times 1e-16.
        gain = min(duration, spectrum.inverse_values(system.ridge).max())
        tolerance = max(_LANCZOS_TOLERANCE, 1e-15 * gain * spectrum.values[-1])
        # Kα must not leave the basis either: a huge part of α near the null space can hide an error in the rest.
        outside = (image - basis.T @ (basis @ image)) @ small.coef[start:]
        steady = _small(coef - best.coef, coef, min(tolerance, 1e-6)) and _small(outside, y, min(tolerance, 1e-4))
        settled = space.is_complete or (start > 0 and steady)
        best = Attempt(coef, [], small.singular, accurate=bool(settled))
        system.report(used / capacity)
        if settled:
            break
    return best


def _small(errors: Array, values: Array, tolerance: float) -> bool:
    return bool((np.linalg.norm(errors, axis=0) <= tolerance * np.linalg.norm(values, axis=0)).all())
