"""What `distill` made."""

import base64
import io

import numpy as np
from numpy.typing import ArrayLike

from widelimit._util.checks import of_one_shape, real_array, samples
from widelimit._util.errors import WidelimitError
from widelimit._util.rows import dense
from widelimit.views import theme
from widelimit.views.figures.grids import matrix
from widelimit.views.sheets import are_pictures, sheet

_WIDTH, _MARGINS = 700, 110  # of a figure, in pixels


def distilled(
    x_small: ArrayLike, y_small: ArrayLike | None = None, *, classes: ArrayLike | None = None
) -> "theme.Figure":
    """What `wl.distill` made: images side by side, or else rows as colours, with each column standardized.

    Args:
        x_small: Images of shape (n, height, width, channels), where grey ones may lack the last axis, or other
            samples of one shape.
        y_small: Their targets, of shape (n,) or (n, c). They are drawn to the right of rows, and not with images.
        classes: `np.unique(y)` of a classification. It gives each class's images a column under its name.

    Returns:
        A Plotly figure.

    Examples:
        >>> import numpy as np
        >>> import widelimit as wl
        >>> images = np.random.default_rng(0).random((4, 8, 8, 3))
        >>> wl.plot.distilled(images, classes=["cat", "dog"]).layout.xaxis.ticktext
        ('cat', 'dog')
        >>> wl.plot.distilled([[0.0, 30.0], [2.0, 10.0]], [5.0, 7.0]).data[0].z.tolist()
        [[-1.0, 1.0, -1.0], [1.0, -1.0, 1.0]]
    """
    x = np.asarray(dense(of_one_shape("x_small", samples("x_small", x_small), "This figure"), "This figure"))
    y = np.empty((len(x), 0)) if y_small is None else real_array("y_small", y_small)
    texts = [] if classes is None else list(map(str, np.ravel(classes)))
    names = list(map(theme.short_literals(texts, 16).__getitem__, texts))
    if len(y) != len(x) or y.ndim > 2:
        raise WidelimitError(f"y_small must have shape ({len(x)},) or ({len(x)}, c), as x_small has, not {y.shape}.")
    if classes is not None and not (names and y[0].size in (0, len(names))):
        raise WidelimitError(f"classes must name the {y[0].size} columns of y_small, and it has {len(names)} names.")
    if not are_pictures(x.shape[1:]):
        cells = np.hstack([x.reshape(len(x), -1), y.reshape(len(x), y[0].size)])
        cells = (cells - cells.mean(axis=0)) / np.where(np.ptp(cells, axis=0) > 0, cells.std(axis=0), 1)
        figure = matrix(cells, rows="sample", columns="x, then y" if y.size else "x", entries="standardized")
        return figure.add_vline(x[0].size - 0.5, line_color=theme.VERMILION) if y.size else figure
    if names and len(x) % len(names):
        raise WidelimitError(f"{len(x)} images do not divide among {len(names)} classes. Leave out classes.")
    picture, file = sheet(x, len(names) or None), io.BytesIO()
    picture.save(file, "PNG")
    source = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    ticks = {"tickvals": (np.arange(len(names)) + 0.5) * picture.width / max(len(names), 1), "ticktext": names}
    x_axis = {**ticks, "side": "top", "showgrid": False, "zeroline": False} if names else theme.HIDDEN
    height = _MARGINS + min(_WIDTH, _WIDTH * picture.height // picture.width)
    return theme.figure([{"type": "image", "source": source, "hoverinfo": "skip"}], x_axis, height=height)
