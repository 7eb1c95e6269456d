"""What gradient descent does to a wide network, without training one."""

import math
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.integrate import solve_ivp

from widelimit._util.checks import Array, one_of, real_array, real_number, samples
from widelimit._util.errors import AccuracyError, SingularMatrixWarning, WidelimitError
from widelimit._util.lazy import lazy_property
from widelimit._util.memory import Memory, budget, require
from widelimit.analysis.losses import Cost, cost_and_targets, squared
from widelimit.kernels.neural import Kernel
from widelimit.networks.layers import Dense, Layer, leaves
from widelimit.solvers.spectrum import Spectrum, eigh_bytes
from widelimit.solvers.system import noise_level

if TYPE_CHECKING:
    from torch import nn

    from widelimit.empirical.batches import ModuleInputs
    from widelimit.empirical.function import ModuleFunction, Output, Parameters
_LARGEST_STIFF_SYSTEM = 2000  # an implicit solver holds and factors a dense Jacobian
_TOLERANCE = 1e-9


class Prediction:
    """The outputs at new samples, over initializations. An array of times adds a first axis to each member."""

    def __init__(self, mean: Array, std: Callable[[], Array], cov: Callable[[], Array]) -> None:
        self._mean, self._std, self._cov = mean, std, cov

    def __repr__(self) -> str:
        return f"<Prediction of shape {self._mean.shape}>"

    @property
    def mean(self) -> Array:
        """Shaped like y, with a row for each new sample."""
        return self._mean

    @lazy_property
    def std(self) -> Array:
        """Shaped like `mean`. It is computed on first use."""
        return self._std()

    @lazy_property
    def cov(self) -> Array:
        """(m, m) for m new samples. Outputs are independent and share it. It is computed on first use."""
        return self._cov()


class _Infinite:
    """An infinitely wide network. Its outputs start as independent Gaussian processes with mean 0."""

    def __init__(self, net: Layer, x: ArrayLike, kind: str, memory: Memory) -> None:
        self.kernel, self.prior = Kernel(net, kind=kind), Kernel(net, kind="nngp")
        self.x, self.memory = samples("x", x).copy(), memory
        self.count, self.precision, self.outputs = len(self.x), self.kernel.precision, None
        self.last_width = [1, *(layer.width for layer in leaves(net) if isinstance(layer, Dense))][-1]

    def start(self, new: "ModuleInputs | None", columns: int) -> Array:
        return np.zeros((self.count if new is None else len(samples("x_new", new)), columns))

    def theta(self, new: "ModuleInputs | None") -> Array:
        return self.kernel(*([self.x] if new is None else [new, self.x]), memory=self.memory)


class _Finite:
    """One module. With `full`, the kernel has a row for each output of each sample."""

    def __init__(self, function: "ModuleFunction", x: "ModuleInputs", full: bool, memory: Memory) -> None:
        from widelimit.empirical.batches import Batch
        from widelimit.empirical.matrices import outputs_of

        self._function, self._full, self.memory = function, full, memory
        self._x = Batch.of("x", x).copy().part(slice(None))
        self._start = outputs_of(function, "x", self._x, memory)
        self.precision, (self.count, self.outputs) = self._function.precision, self._start.shape
        self.last_width = self.outputs

    def start(self, new: "ModuleInputs | None", columns: int) -> Array:
        from widelimit.empirical.matrices import outputs_of

        values = self._start if new is None else outputs_of(self._function, "x_new", new, self.memory)
        return values.reshape(-1, 1) if self._full else values

    def theta(self, new: "ModuleInputs | None") -> Array:
        from widelimit.empirical.matrices import tangent_kernel

        x1, x2 = (self._x, None) if new is None else (new, self._x)
        theta = tangent_kernel(self._function, x1, x2, "full" if self._full else "mean", self.memory, None)
        return theta.transpose(0, 2, 1, 3).reshape(-1, self._start.size) if self._full else theta


class Dynamics:
    """Gradient descent in continuous time on ½‖f(x) − y‖², for `net` at infinite width.

    With B = Θ(z, x) Θ⁻¹(I − e^(−rate · time · Θ)), the outputs at z have mean B y and covariance
    Σ(z, z) + B Σ Bᵀ − B Σ(x, z) − Σ(z, x) Bᵀ. `kind="nngp"` trains the last layer alone. `loss` may also be
    "cross_entropy", "logistic" or a function from (f, y) to (value, gradient by f). Those are integrated from f₀ = 0.

    >>> from widelimit import Dense, Serial
    >>> trained = Dynamics(Serial(Dense(1)), [[1.0]], [2.0]).predict([[1.0]], time=1.0)
    >>> trained.mean.round(4), trained.std.round(4)
    (array([1.2642]), array([0.3679]))
    """

    def __init__(
        self,
        net: Layer,
        x: ArrayLike,
        y: ArrayLike,
        *,
        rate: float = 1.0,
        kind: str = "ntk",
        loss: str | Cost = "squared",
        memory: Memory = None,
    ) -> None:
        self._prepare(_Infinite(net, x, kind, memory), y, rate, loss)

    @classmethod
    def of_module(
        cls,
        module: "nn.Module",
        x: "ModuleInputs",
        y: ArrayLike,
        *,
        rate: float = 1.0,
        loss: str | Cost = "squared",
        reduce: str = "full",
        output: "Output" = None,
        parameters: "Parameters" = None,
        memory: Memory = None,
    ) -> Self:
        """The same for one PyTorch module, from its own f₀ and empirical NTK. Nothing is random, so `std` is 0.

        It is exact for `linearize(module)`. `reduce="mean"` gives all outputs one kernel, which is much cheaper.
        """
        from widelimit.empirical.function import ModuleFunction

        dynamics, full = cls.__new__(cls), one_of("reduce", reduce, ("full", "mean")) == "full"
        function = ModuleFunction.of(module, output, parameters, lasting=True).with_parameters()
        dynamics._prepare(_Finite(function, x, full, memory), y, rate, loss)
        return dynamics

    def _prepare(self, network: _Infinite | _Finite, y: ArrayLike, rate: float, loss: str | Cost) -> None:
        self._network, self._rate = network, real_number("rate", rate, positive=True)
        targets = real_array("y", y.detach().cpu() if hasattr(y, "detach") else y).astype(np.float64)
        if len(targets) != network.count:
            raise WidelimitError(f"x has {network.count:,} samples and y has {len(targets):,}. Give each one target.")
        self._cost, self._y = cost_and_targets(loss, targets, network.outputs, network.last_width)
        self._start = network.start(None, self._y[0].size)
        size = len(self._start)
        self._require(eigh_bytes(size) * 6 // 5, f"The dynamics of {size:,} values")
        self._theta = network.theta(None)
        self._spectrum = Spectrum.of(self._theta, noise_level(self._theta.diagonal(), network.precision))

    def _require(self, size: int, job: str) -> None:
        remedy = 'Use fewer samples, outputs or times, or allow more memory. For a module, reduce="mean" needs less.'
        require(size, budget(self._network.memory), job, remedy)

    @property
    def max_rate(self) -> float:
        """2 / λ_max(Θ). Discrete steps on the squared loss converge below this rate, and diverge above it."""
        largest = float(self._spectrum.values[-1])
        return 2 / largest if largest else math.inf

    def predict(self, x_new: "ModuleInputs", time: ArrayLike = math.inf) -> Prediction:
        """The outputs at `x_new` after `time`, which is a number or an array. A discrete step takes a time of 1."""
        durations, shape = self._durations(time)
        start = self._network.start(x_new, self._y[0].size)
        self._require(8 * (len(durations) * start.size + 6 * len(start) * len(self._start)), "This prediction")
        cross = self._network.theta(x_new)
        mean = (start + cross @ self._coefficients(durations)).reshape(*shape, -1, *self._y.shape[1:])
        count = mean.shape[len(shape)]
        new = samples("x_new", x_new).copy() if isinstance(self._network, _Infinite) else np.empty(0)

        def std() -> Array:
            deviations = np.sqrt(np.maximum(self._spread(new, count, cross, durations, whole=False), 0))
            return np.repeat(deviations, self._y[0].size).reshape(mean.shape)

        def cov() -> Array:
            self._require(8 * (len(durations) + 3) * count**2, "This covariance")
            return self._spread(new, count, cross, durations, whole=True).reshape(*shape, count, count)

        return Prediction(mean, std, cov)

    def loss(self, time: ArrayLike, *, of_mean: bool = False) -> Array | float:
        """The training loss, summed over the samples, at a time or an array of times.

        The squared loss is averaged over initializations. `of_mean` gives the mean prediction's instead, which is less.
        """
        durations, shape = self._durations(time)
        if self._cost is squared:
            energies = np.square(self._residual).sum(axis=1)
            if isinstance(self._network, _Infinite) and not of_mean:
                energies += self._y[0].size * np.maximum(self._prior.diagonal(), 0)
            values = [_decays(self._spectrum, duration) ** 2 @ energies / 2 for duration in durations]
        else:
            outputs = self._start + self._theta @ self._coefficients(durations)
            values = [self._cost(f.reshape(self._y.shape), self._y)[0] for f in outputs]
        return np.reshape(values, shape)[()]

    def _durations(self, time: ArrayLike) -> tuple[Array, tuple[int, ...]]:
        times = np.asarray(time)
        if times.dtype.kind not in "iuf" or not times.size or not (times >= 0).all():
            raise WidelimitError(f"time must be a number of at least 0, or inf, or an array of them, not {time!r:.80}.")
        spectrum, coarse = self._spectrum, self._network.precision > 1e-10
        if coarse and self._rate * times.max() * spectrum.noise > 0.1 and not spectrum.inverse_values(0).all():
            warnings.warn(
                "The kernel is singular at the precision of float32, and its weakest directions, which start to count "
                f"at a time of {0.1 / spectrum.noise / self._rate:.2g}, are left out. For a module, use .double().",
                SingularMatrixWarning,
                stacklevel=3,
            )
        return self._rate * times.astype(np.float64).ravel(), times.shape

    @lazy_property
    def _residual(self) -> Array:
        """y − f₀, in the eigenvectors' basis."""
        return self._spectrum.vectors.T @ (self._y.reshape(self._start.shape) - self._start)

    @lazy_property
    def _prior(self) -> Array:
        """Σ(x, x), in the eigenvectors' basis."""
        network, vectors = self._network, self._spectrum.vectors
        assert isinstance(network, _Infinite)
        same = network.kernel == network.prior
        return vectors.T @ (self._theta if same else network.prior(network.x, memory=network.memory)) @ vectors

    def _coefficients(self, durations: Array) -> Array:
        self._require(24 * len(durations) * self._start.size, f"A trajectory of {len(durations):,} times")
        if self._cost is not squared:
            return _integrated(self._theta, self._start, self._y, self._cost, durations)
        return np.stack(
            [self._spectrum.vectors @ (_gains(self._spectrum, t)[:, None] * self._residual) for t in durations]
        )

    def _spread(self, new: Array, count: int, cross: Array, durations: Array, *, whole: bool) -> Array:
        """For each duration, the covariance or only its diagonal."""
        network, vectors = self._network, self._spectrum.vectors
        if isinstance(network, _Finite):
            return np.zeros((len(durations), *[count] * (1 + whole)))
        if self._cost is not squared:
            raise WidelimitError(
                "Only the squared loss keeps the outputs Gaussian, so this one has no std or cov. Use "
                "Dynamics.of_module on several networks."
            )
        own = (network.prior if whole else network.prior.diag)(new, memory=network.memory)
        shared = cross if network.kernel == network.prior else network.prior(new, network.x, memory=network.memory)
        cross, shared, result = cross @ vectors, shared @ vectors, np.empty((len(durations), *own.shape))
        for at, duration in enumerate(durations):
            b = cross * _gains(self._spectrum, duration)
            half = b @ self._prior / 2 - shared
            change = half @ b.T if whole else np.vecdot(half, b)
            result[at] = own + (change + change.T)
        return result


def _gains(spectrum: Spectrum, duration: float) -> Array:
    """The eigenvalues of Θ⁻¹(I − e^(−duration · Θ)), for the squared loss."""
    inverse = spectrum.inverse_values(0)
    if duration == math.inf:
        return inverse
    # A null direction changes no prediction, until its growing coefficient magnifies rounding error.
    null = duration if duration * spectrum.noise < 1e-2 else 0
    return np.where(inverse > 0, -np.expm1(-duration * spectrum.values) * inverse, null)


def _decays(spectrum: Spectrum, duration: float) -> Array:
    """The eigenvalues of e^(−duration · Θ)."""
    live = spectrum.inverse_values(0) > 0
    return np.where(live, np.exp(-duration * np.where(live, spectrum.values, 1)), 1)


def _integrated(theta: Array, start: Array, y: Array, cost: Cost, durations: Array) -> Array:
    """The coefficients α_t of f_t = f₀ + Θ α_t, from α' = −∇C(f_t) and α₀ = 0, for any cost C.

    `start` is f₀, with one row for each of `theta`, and the result has one such array per duration.
    """
    if np.isinf(durations).any():
        raise WidelimitError("Only the squared loss has a closed form at infinite time. Give a finite time.")

    def slope(_: float, coef: Array) -> Array:
        return -cost((start + theta @ coef.reshape(start.shape)).reshape(y.shape), y)[1].ravel()

    ordered, places = np.unique(durations, return_inverse=True)
    if not ordered[-1]:
        return np.zeros((len(durations), *start.shape))
    zero = np.zeros(start.size)
    scale = (np.abs(slope(0, zero)).max() or 1) * min(ordered[-1], 1 / (theta.diagonal().max() or 1))
    method = "LSODA" if start.size <= _LARGEST_STIFF_SYSTEM else "DOP853"
    with np.errstate(over="ignore", invalid="ignore"):
        path = solve_ivp(slope, (0, ordered[-1]), zero, method, ordered, rtol=_TOLERANCE, atol=_TOLERANCE * scale)
    if not path.success or not np.isfinite(path.y).all():
        raise AccuracyError(f"The descent could not be followed: {path.message} Check the loss, or use a shorter time.")
    return path.y.T[places].reshape(len(durations), *start.shape)
