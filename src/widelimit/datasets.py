"""Three small examples. Each returns (x, y), with one row of x per sample."""

import numpy as np

from widelimit._util.checks import Array, real_number, whole_number
from widelimit._util.memory import budget, require

__all__ = ["modular_addition", "noisy_sine", "tanh_neuron"]


def noisy_sine(n: int = 40, *, noise: float = 0.15, seed: int = 0) -> tuple[Array, Array]:
    """y = sin 2x + Gaussian noise, at sorted random points between −3 and 3. No straight line fits it.

    Args:
        n: The number of points.
        noise: The noise's standard deviation.
        seed: Of the points and the noise.

    Returns:
        x of shape (n, 1), and y of shape (n,).

    Examples:
        >>> import numpy as np, widelimit as wl
        >>> x, y = wl.datasets.noisy_sine(5, noise=0.0)
        >>> x.shape, np.allclose(y, np.sin(2 * x[:, 0]))
        ((5, 1), True)
    """
    rng = np.random.default_rng(whole_number("seed", seed, minimum=0))
    x = np.sort(rng.uniform(-3, 3, whole_number("n", n)))
    return x[:, None], np.sin(2 * x) + real_number("noise", noise, minimum=0) * rng.standard_normal(n)


def tanh_neuron() -> tuple[Array, Array]:
    """y = 0.9 tanh(0.8 x) at x = −2, −1, 0, 1, 2: the data of the one-neuron network θ₂ tanh(θ₁ x).

    Returns:
        x of shape (5, 1), and y of shape (5,).

    Examples:
        >>> import widelimit as wl
        >>> x, y = wl.datasets.tanh_neuron()
        >>> y.round(2)
        array([-0.83, -0.6 ,  0.  ,  0.6 ,  0.83])
    """
    x = np.linspace(-2, 2, 5)
    return x[:, None], 0.9 * np.tanh(0.8 * x)


def modular_addition(p: int = 7) -> tuple[Array, Array]:
    """All p² pairs (a, b), as two one-hot vectors side by side, and the classes (a + b) mod p.

    Args:
        p: The modulus, at least 2.

    Returns:
        x of shape (p², 2p), and y of shape (p²,).

    Examples:
        >>> import widelimit as wl
        >>> x, y = wl.datasets.modular_addition(3)
        >>> x[5], int(y[5])  # 1 + 2
        (array([0., 1., 0., 0., 0., 1.]), 0)
    """
    p = whole_number("p", p, minimum=2)
    require(32 * p**3, budget(None), f"Addition modulo {p:,}", "Use a smaller p.")
    a, b = np.divmod(np.arange(p * p), p)
    return np.hstack([np.eye(p)[a], np.eye(p)[b]]), (a + b) % p
