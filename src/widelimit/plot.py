"""The plots of the explorer and of the report, each as a Plotly figure, and the report itself.

They need the extra `plot`. Text from the data is shown as it is, and never read as Plotly's tags.
"""

from widelimit.views.figures.analysis import propagation, selection, spectrum
from widelimit.views.figures.convergence import convergence, ridge_search
from widelimit.views.figures.distilled import distilled
from widelimit.views.figures.functions import curves, training
from widelimit.views.figures.grids import loss_surface, matrix
from widelimit.views.figures.mistakes import mistakes
from widelimit.views.figures.scores import confusion, predicted_against_true
from widelimit.views.reporting import report

__all__ = [
    "confusion",
    "convergence",
    "curves",
    "distilled",
    "loss_surface",
    "matrix",
    "mistakes",
    "predicted_against_true",
    "propagation",
    "report",
    "ridge_search",
    "selection",
    "spectrum",
    "training",
]
