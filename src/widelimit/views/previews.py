"""A sample as a page shows it: a small picture, or its first cells."""

import base64
import io
from collections.abc import Callable

import numpy as np
import pandas as pd
from PIL import Image
from scipy.sparse import csr_array

from widelimit._util.checks import Array
from widelimit._util.ragged import Graph
from widelimit._util.rows import is_sparse
from widelimit.data.request import Inputs

LARGEST_SIDE = 96
_MOST_COLUMNS = 8
_LONGEST_TYPED_NUMBER = 14  # one of more characters was computed, and its last digits say nothing


def first_cells(samples: Inputs, row: int, identifiers: tuple[str, ...]) -> list[tuple[str, str]]:
    if hasattr(samples, "to_pandas"):  # Arrow and Polars
        samples = samples.to_pandas()
    if isinstance(samples, pd.Series) and isinstance(samples.iloc[row], np.ndarray | list | Graph):
        samples = samples.to_numpy()
    if isinstance(samples, pd.DataFrame | pd.Series):
        cells = [(str(name), values.iloc[row]) for name, values in pd.DataFrame(samples).items()]
    elif is_sparse(samples):
        entries = csr_array(samples)[[row]]
        cells = [(f"x[{at}]", value) for at, value in zip(entries.indices, entries.data, strict=True)]
    elif isinstance(graph := samples[row], Graph):
        cells = [
            ("nodes", len(graph.nodes)),
            ("edges", graph.edges.nnz if is_sparse(graph.edges) else len(graph.edges)),
        ]
    else:
        cells = [(f"x[{at}]", value) for at, value in enumerate(np.asarray(samples[row], object).ravel())]
    cells.sort(key=lambda cell: cell[0] not in identifiers)
    shown = [(name, value_text(value)) for name, value in cells[:_MOST_COLUMNS]]
    return shown + [("…", f"{len(cells) - len(shown):,} more")] * (len(cells) > len(shown))


def painter(*samples: Array) -> Callable[[Array], str]:
    """A function from a sample to a data URL. All share one scale, from the samples' least value to their greatest."""
    low, high = min(float(sample.min()) for sample in samples), max(float(sample.max()) for sample in samples)

    def paint(sample: Array) -> str:
        pixels = np.atleast_3d(255 * (sample.astype(np.float64) - low) / (high - low or 1))
        pixels = pixels if pixels.shape[2] == 3 else pixels.mean(axis=2)
        picture, file = Image.fromarray(pixels.round().astype(np.uint8)), io.BytesIO()
        if (zoom := LARGEST_SIDE // max(picture.size)) > 1:  # or a viewer would blur the few pixels
            picture = picture.resize((zoom * picture.width, zoom * picture.height), Image.Resampling.NEAREST)
        picture.thumbnail((LARGEST_SIDE, LARGEST_SIDE))
        picture.save(file, "PNG")
        return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()

    return paint


def value_text(value: object) -> str:
    if pd.isna(value) is True or (isinstance(value, str) and not value):
        return "missing"
    if isinstance(value, float | np.floating):
        if float(value).is_integer() and abs(float(value)) < 1e15:
            return f"{value:.0f}"
        return str(value) if len(str(value)) <= _LONGEST_TYPED_NUMBER else f"{value:.6g}"
    return str(value).removesuffix(" 00:00:00") if isinstance(value, pd.Timestamp) else str(value)
