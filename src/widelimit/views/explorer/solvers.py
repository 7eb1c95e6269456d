"""Page 5: three iterative solvers on one system, regular or singular."""

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning

import widelimit as wl
from widelimit._util.checks import Array
from widelimit.views.explorer.page import Choice, Drawing, Page, Slider
from widelimit.views.figures.convergence import convergence, logarithmic
from widelimit.views.figures.grids import matrix

_SAMPLES, _COPIES = 64, 16
_STEPS, _TOLERANCE = 300, 1e-8
_HIGHEST_SHOWN = 20
_FLOW_TIMES = np.geomspace(1, 1e5, 51)


def _problem(singular: bool) -> tuple[Array, Array]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((_SAMPLES, 4))
    if singular:
        x[-_COPIES:] = x[:_COPIES]
    y = np.sin(2 * x[:, 0]) + 0.15 * rng.standard_normal(_SAMPLES)
    return wl.Kernel(wl.mlp(2), engine="reference")(x), y


def draw(system: str, ridge: float, block_size: int) -> Drawing:
    singular = system == "singular"
    gram, y = _problem(singular)
    rate = 1 / (np.linalg.norm(gram, 2) + ridge)
    with warnings.catch_warnings():
        for shown_on_the_page in (ConvergenceWarning, wl.SingularMatrixWarning):
            warnings.simplefilter("ignore", shown_on_the_page)
        best, boosting, gradients, *flows = (
            wl.solve(gram, y, ridge=ridge, solver=solver)
            for solver in (
                wl.GradientFlow(),
                wl.Boosting(block_size, steps=_STEPS, tol=_TOLERANCE),
                wl.ConjugateGradient(rank=0, steps=_STEPS, tol=_TOLERANCE),
                *(wl.GradientFlow(time, rate=rate) for time in _FLOW_TIMES),
            )
        )
    flow = np.column_stack([_FLOW_TIMES, [solution.residual for solution in flows]])
    flow = flow[: 1 + np.count_nonzero(flow[:, 1] > _TOLERANCE)]
    histories = {"gradient flow": flow, "boosting": boosting.history, "conjugate gradients": gradients.history}
    figure = convergence(histories, floor=best.residual if best.singular else None)
    figure.layout.xaxis.update(logarithmic(_FLOW_TIMES))
    if gradients.history.max() > _HIGHEST_SHOWN:  # a diverging solver would flatten the others
        lowest = min(flow[:, 1].min(), boosting.history.min(), gradients.history.min())
        figure.layout.yaxis.update(range=np.log10([lowest / 2, _HIGHEST_SHOWN]), dtick=1)

    finding = (
        f"Conjugate gradients return a residual of {gradients.residual:.2g} after {len(gradients.history)} steps, and "
        f"boosting {boosting.residual:.2g} after {len(boosting.history)}. The flow is at {flow[-1, 1]:.2g} after a "
        f"time of {flow[-1, 0]:,.0f}."
    )
    if best.singular:
        finding += f" No α does better than {best.residual:.2g}, since equal inputs have different targets."
        finding += "" if gradients.converged else " Conjugate gradients diverge, and return their best step."
    elif singular:
        finding += " K is singular, but K + λI is not."
    return Drawing([figure, matrix(gram)], finding)


PAGE = Page(
    path="solvers",
    tab="Solvers",
    title="Three solvers, one system",
    text=(
        f"K is the NTK of {_SAMPLES} random points. Gradient flow is what training does, and a unit of its time is one "
        "step at the rate η = 1/‖K + λI‖. Boosting solves random blocks exactly and combines them. Conjugate gradients "
        f"run here with no preconditioner. The switch makes K singular, by repeating {_COPIES} inputs with fresh noise "
        "in their targets."
    ),
    formulas=[
        r"(K + \lambda I)\, \alpha = y",
        r"\dot\alpha = \eta\, (y - (K + \lambda I)\, \alpha)",
        r"\text{residual} = \|(K + \lambda I)\, \alpha - y\| \,/\, \|y\|",
    ],
    controls=[
        Choice("system", "K", {name: name for name in ("regular", "singular")}),
        Slider("ridge", "λ", (0, 0.001, 0.01, 0.1, 1, 10), 0),
        Slider("block_size", "block size", (2, 4, 8, 16, 32), 16),
    ],
    headings=["Convergence", "The matrix K"],
    draw=draw,
)
