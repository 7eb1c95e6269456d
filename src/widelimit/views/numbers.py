"""Numbers as a reader sees them."""

import math

import numpy as np
import pandas as pd


def number_text(value: float, detail: float = 0) -> str:
    """Four digits, or as many more as it takes to show a difference of `detail` to two."""
    digits = math.ceil(math.log10(abs(value)) - math.log10(detail)) + 2 if value and detail else 0
    whole = len(f"{abs(value):.0f}")
    return f"{value:,.{min(max(4, digits, whole if whole < 13 else 0), 15)}g}".replace("-", "−")


def similarity_text(similarity: float) -> str:
    """A smooth kernel finds all samples alike to several digits, so the decimals go on until they differ from 1."""
    decimals = 1 - math.floor(math.log10(1 - similarity)) if similarity < 1 - 1e-9 else 0
    return f"{similarity:.{min(max(3, decimals), 7)}f}"


def value_text(value: object) -> str:
    if pd.isna(value) is True:
        return "missing"
    if isinstance(value, float | np.floating):
        return f"{value:.0f}" if float(value).is_integer() and abs(float(value)) < 1e15 else f"{value:.6g}"
    return str(value).removesuffix(" 00:00:00") if isinstance(value, pd.Timestamp) else str(value)
