"""ReLU's NTK on raw pixels, whose flat regions bring patches close to its kink, against that on whitened ones."""

from functools import partial
from pathlib import Path

import numpy as np
from measuring import best_seconds, print_header, print_row

import widelimit as wl

ROWS, COLUMNS, ROUNDS = 16, 32, 4
NETWORKS = {
    "Myrtle5": wl.myrtle(5),
    "Myrtle10": wl.myrtle(10),
    "`wide_resnet(16)`": wl.wide_resnet(16),
    "Three convolutions with biases": wl.Serial(
        *[wl.Conv(64, w_std=1.4, b_std=0.1), wl.Relu()] * 3, wl.GlobalAvgPool()
    ),
}


def on_next(kernel: wl.Kernel, batches: list[np.ndarray]) -> None:
    kernel(*np.split(batches.pop(), [ROWS]))


def run(cifar: Path | None, fashion: Path) -> None:
    print_header("NTK of", "Images", "Whitened, ms per pair", "Pixels from 0 to 1", "From 0 to 255", "Standardized")
    for data, folder in (("CIFAR-10", cifar), ("Fashion-MNIST", fashion)):
        if not folder or not folder.exists():
            continue
        raw = wl.read(folder, split="test")[0][:4000].astype(np.float64)
        forms = wl.ZCA().fit_transform(raw), raw / 255, raw, (raw - raw.mean()) / raw.std()
        for name, net in NETWORKS.items():
            batches = (np.split(x[: ROUNDS * (ROWS + COLUMNS)], ROUNDS) for x in forms)
            calls = {str(at): partial(on_next, wl.Kernel(net), some) for at, some in enumerate(batches)}
            whitened, *others = best_seconds(calls, ROUNDS).values()
            print_row(
                name, data, f"{1e3 * whitened / ROWS / COLUMNS:.3g}", *(f"{one / whitened:.2f}×" for one in others)
            )
