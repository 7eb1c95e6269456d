"""Page 1: kernel ridge regression against a straight line."""

import numpy as np

import widelimit as wl
from widelimit._util.checks import Array
from widelimit.views import theme
from widelimit.views.explorer.page import Choice, Drawing, Page, Slider
from widelimit.views.figures.functions import curves
from widelimit.views.figures.grids import matrix


def _kernel(kind: str, sigma: float) -> wl.Kernel | wl.Rbf:
    if kind == "rbf":
        return wl.Rbf(sigma)
    net = wl.Serial(wl.Dense(512, w_std=1 / sigma, b_std=2.0), wl.Erf(), wl.Dense(1))
    return wl.Kernel(net, kind=kind, engine="reference")  # compiling would take longer than computing


def _truth(x: Array) -> Array:
    return np.sin(2 * x)


def draw(kind: str, sigma: float, ridge: float) -> Drawing:
    (x, y), kernel = wl.datasets.noisy_sine(), _kernel(kind, sigma)
    curved, straight = (wl.KernelRegressor(one, ridge=ridge).fit(x, y) for one in (kernel, wl.Linear()))
    fit = curves({"kernel ridge": curved, "linear ridge": straight, "sin 2x": _truth}, x, y)
    fit.data[2].line = {"color": theme.GREY, "dash": "dot", "width": 1.5}
    fit.layout.yaxis.range = (-1.7, 1.7)
    gaps = [wl.function_space.seminorm(model.predict(x) - _truth(x[:, 0])) for model in (curved, straight)]
    finding = (
        f"At the {len(x)} training inputs, kernel ridge is {gaps[0]:.3f} from sin 2x and linear ridge {gaps[1]:.3f}, "
        "as a root mean square."
    )
    return Drawing([fit, matrix(kernel(x))], finding)


PAGE = Page(
    path="ridge",
    tab="Kernel ridge",
    title="Kernel ridge regression",
    text=(
        "No straight line fits y = sin 2x + noise, but a weighted sum of kernels, with an intercept b, does. σ is the "
        "distance over which two inputs count as similar, and the ridge λ trades fit for smoothness. The NNGP and the "
        "NTK belong to an infinitely wide network with one hidden layer of erf units, whose input weights have the "
        "scale 1/σ."
    ),
    formulas=[
        r"f(z) = \sum\nolimits_i \alpha_i\, k(z, x_i) + b",
        r"\alpha = (K + \lambda I)^{-1} (y - b)",
        r"k_\text{RBF}(x, z) = e^{-(x - z)^2 / 2\sigma^2}",
    ],
    controls=[
        Choice("kind", "kernel", {"RBF": "rbf", "NNGP": "nngp", "NTK": "ntk"}),
        Slider("sigma", "σ", [step / 20 for step in range(1, 41)], 0.4),
        Slider("ridge", "λ", [float(f"{digit}e{power}") for power in range(-4, 2) for digit in (1, 2, 5)], 0.05),
    ],
    headings=["The fit", "The Gram matrix K, with the samples in order of x"],
    draw=draw,
)
