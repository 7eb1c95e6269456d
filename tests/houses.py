"""A table with every kind of column, whose price is known."""

import numpy as np
import pandas as pd

NOISE = 5


def houses(count, seed=0):
    rng = np.random.default_rng(seed)
    days = rng.integers(0, 700, count)
    frame = pd.DataFrame(
        {
            "id": np.arange(count) + 1000 * seed,
            "area": rng.uniform(30, 120, count).round(1),
            "town": rng.choice(["Ayr", "Bath", "NA"], count),
            "garden": rng.random(count) < 0.5,
            "sold": pd.Timestamp("2023-01-01") + pd.to_timedelta(days, "D"),
            "visits": np.where(rng.random(count) < 0.2, np.nan, rng.lognormal(2, 1, count).round()),
            "country": "UK",
        }
    )
    price = frame["area"] * (2 + (frame["town"] == "Bath")) + 30 * frame["garden"] + days / 10
    return frame, (price + NOISE * rng.standard_normal(count)).to_numpy()
