"""What gradient descent does to a wide network, without training one."""

import math
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike

from widelimit._util.checks import Array, one_of, real_array, real_number, samples
from widelimit._util.errors import SingularMatrixWarning, WidelimitError
from widelimit._util.lazy import lazy_property
from widelimit._util.memory import Memory, budget, require
from widelimit.analysis.descent import Descent
from widelimit.analysis.losses import Cost, cost_and_targets, squared
from widelimit.kernels.neural import Kernel
from widelimit.networks.containers import leaves
from widelimit.networks.convolutions import Conv
from widelimit.networks.layers import Dense, Layer, Weighted
from widelimit.networks.lowering import Signal
from widelimit.solvers.spectrum import Spectrum, eigh_bytes
from widelimit.solvers.system import noise_level

if TYPE_CHECKING:
    from torch import nn

    from widelimit.empirical.batches import ModuleInputs
    from widelimit.empirical.function import ModuleFunction, Output, Parameters


class Prediction:
    """The outputs at new samples, over initializations, from `Dynamics.predict`.

    An array of times adds a first axis to each member.

    Examples:
        >>> import numpy as np, widelimit as wl
        >>> dynamics = wl.Dynamics(wl.Serial(wl.Dense(1)), [[1.0]], [2.0])
        >>> found = dynamics.predict([[3.0]], time=[0.0, np.log(2)])  # at the start, and halfway
        >>> found.mean.round(4).tolist(), found.std.round(4).tolist()
        ([[0.0], [3.0]], [[3.0], [1.5]])
        >>> found.cov.shape
        (2, 1, 1)
    """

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


def _last_width(net: Layer) -> int:
    """Of the outputs. The channels of a last Conv count as features, and not as classes."""
    weighted = [Dense(1), *(layer for layer in leaves(net) if isinstance(layer, Weighted))]
    if isinstance(weighted[-1], Conv):
        return [layer.width for layer in weighted if isinstance(layer, Dense)][-1]
    return Signal((), 0, checked=False).through(net).channels or 1


class _Infinite:
    """An infinitely wide network. Its outputs start as independent Gaussian processes with mean 0."""

    def __init__(self, net: Layer, x: ArrayLike, kind: str, parametrization: str, memory: Memory) -> None:
        self.kernel, self.prior = Kernel(net, kind=kind, parametrization=parametrization), Kernel(net, kind="nngp")
        if kind == "nngp" and parametrization != "ntk":
            raise WidelimitError(
                'kind="nngp" is the training of the last layer only under parametrization="ntk". Leave one of them out.'
            )
        self.x, self.memory = samples("x", x).copy(), memory
        self.count, self.precision, self.outputs = len(self.x), self.kernel.precision, None
        self.last_width = _last_width(net)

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
    Σ(z, z) + B Σ Bᵀ − B Σ(x, z) − Σ(z, x) Bᵀ.

    Args:
        net: The network.
        x: The n training samples.
        y: Their targets, of shape (n,) or (n, c). The cross-entropy takes class numbers too.
        rate: The learning rate.
        momentum: Below 1. Above 0 it gives the heavy ball, f'' + (1 − momentum) f' = −rate · Θ ∇loss, from rest.
        kind: "ntk" trains all layers, and "nngp" the last alone.
        parametrization: "ntk", or "standard" for an ordinary module, such as one that `from_torch` has read.
        loss: "squared", "cross_entropy", "logistic", or a NumPy function from (f, y) to (value, gradient by f). All
            but the first are integrated from f₀ = 0, need a finite time, and give only the mean.
        memory: The most that it may allocate, such as `"2GB"`.

    Examples:
        >>> import widelimit as wl
        >>> dynamics = wl.Dynamics(wl.Serial(wl.Dense(1)), [[1.0]], [2.0])
        >>> trained = dynamics.predict([[1.0]], time=1.0)
        >>> trained.mean.round(4), trained.std.round(4)  # 2 (1 − 1/e), and 1/e
        (array([1.2642]), array([0.3679]))
    """

    _momentum = 0.0  # older pickles have none

    def __init__(
        self,
        net: Layer,
        x: ArrayLike,
        y: ArrayLike,
        *,
        rate: float = 1.0,
        momentum: float = 0.0,
        kind: str = "ntk",
        parametrization: str = "ntk",
        loss: str | Cost = "squared",
        memory: Memory = None,
    ) -> None:
        self._prepare(_Infinite(net, x, kind, parametrization, memory), y, rate, momentum, loss)

    @classmethod
    def of_module(
        cls,
        module: "nn.Module",
        x: "ModuleInputs",
        y: ArrayLike,
        *,
        rate: float = 1.0,
        momentum: float = 0.0,
        loss: str | Cost = "squared",
        reduce: str = "full",
        output: "Output" = None,
        parameters: "Parameters" = None,
        memory: Memory = None,
    ) -> Self:
        """The same for one PyTorch module, from its own f₀ and empirical NTK. Nothing is random, so `std` is 0.

        It is exact for `linearize(module)`.

        Args:
            module: Any PyTorch module. It runs in evaluation mode, on its own device, and is not changed.
            x: The n training samples, as the module takes them.
            y: Their targets, with a value for each output. The cross-entropy takes class numbers too.
            rate: The learning rate.
            momentum: As for `Dynamics`.
            loss: As for `Dynamics`. It is integrated from the module's own outputs.
            reduce: "full", or "mean" to give all outputs one kernel, which is much cheaper.
            output: Picks a tensor from what the module returns: a key, a position or a function.
            parameters: Names, parameters or layers to train. The default is all that require a gradient.
            memory: The most that it may allocate, such as `"2GB"`.

        Returns:
            The dynamics, from a snapshot of the weights.
        """
        from widelimit.empirical.function import ModuleFunction

        dynamics, full = cls.__new__(cls), one_of("reduce", reduce, ("full", "mean")) == "full"
        function = ModuleFunction.of(module, output, parameters, lasting=True).with_parameters()
        dynamics._prepare(_Finite(function, x, full, memory), y, rate, momentum, loss)
        return dynamics

    def _prepare(
        self, network: _Infinite | _Finite, y: ArrayLike, rate: float, momentum: float, loss: str | Cost
    ) -> None:
        self._network, self._rate = network, real_number("rate", rate, positive=True)
        self._momentum = real_number("momentum", momentum, minimum=0)
        if self._momentum >= 1:
            raise WidelimitError(f"momentum must be below 1, or training never settles, not {momentum!r}.")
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
        """2 (1 + momentum) / λ_max(Θ). Discrete steps on the squared loss converge only below this rate."""
        largest = float(self._spectrum.values[-1])
        return 2 * (1 + self._momentum) / largest if largest else math.inf

    @property
    def _descent(self) -> Descent:
        return Descent(mass=self._rate / (1 - self._momentum) ** 2 if self._momentum else 0.0)

    def predict(self, x_new: "ModuleInputs", time: ArrayLike = math.inf) -> Prediction:
        """The outputs after training.

        Args:
            x_new: The m samples to predict.
            time: A number or an array. A discrete step takes a time of 1.

        Returns:
            Their mean, standard deviation and covariance over initializations.
        """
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
        """The training loss, summed over the samples. The squared loss is averaged over initializations.

        Args:
            time: A number or an array.
            of_mean: Give the mean prediction's loss instead, which is less.

        Returns:
            The loss, shaped like `time`.
        """
        durations, shape = self._durations(time)
        if self._cost is squared:
            energies = np.square(self._residual).sum(axis=1)
            if isinstance(self._network, _Infinite) and not of_mean:
                energies += self._y[0].size * np.maximum(self._prior.diagonal(), 0)
            values = [self._descent.decays(self._spectrum, duration) ** 2 @ energies / 2 for duration in durations]
        else:
            outputs = self._start + self._theta @ self._coefficients(durations)
            values = [self._cost(f.reshape(self._y.shape), self._y)[0] for f in outputs]
        return np.reshape(values, shape)[()]

    def _durations(self, time: ArrayLike) -> tuple[Array, tuple[int, ...]]:
        times = np.asarray(time)
        if times.dtype.kind not in "iuf" or not times.size or not (times >= 0).all():
            raise WidelimitError(f"time must be a number of at least 0, or inf, or an array of them, not {time!r:.80}.")
        spectrum, coarse = self._spectrum, self._network.precision > 1e-10
        speed = self._rate / (1 - self._momentum)
        if coarse and speed * times.max() * spectrum.noise > 0.1 and not spectrum.inverse_values(0).all():
            warnings.warn(
                "The kernel is singular at the precision of float32, and its weakest directions, which start to count "
                f"at a time of {0.1 / spectrum.noise / speed:.2g}, are left out. For a module, use .double().",
                SingularMatrixWarning,
                stacklevel=3,
            )
        return speed * times.astype(np.float64).ravel(), times.shape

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
            return self._descent.integrated(self._theta, self._start, self._y, self._cost, durations)
        gains = (self._descent.gains(self._spectrum, duration) for duration in durations)
        return np.stack([self._spectrum.vectors @ (gain[:, None] * self._residual) for gain in gains])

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
            b = cross * self._descent.gains(self._spectrum, duration)
            half = b @ self._prior / 2 - shared
            change = half @ b.T if whole else np.vecdot(half, b)
            result[at] = own + (change + change.T)
        return result
