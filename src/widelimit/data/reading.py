"""`read`: a file or folder in, arrays out."""

import os

from widelimit.core.checks import Array, file_path
from widelimit.data.npz import read_npz
from widelimit.data.parquet import read_parquet
from widelimit.data.request import Request


def read(
    path: str | os.PathLike[str], *, target: str | None = None, split: str | None = None
) -> tuple[Array, Array | None]:
    """Return (x, y) from a Parquet image set (a file or a folder) or an .npz file.

    `x` keeps the stored dtype, and images are (n, height, width, channels). `y` holds class names where the data has
    them, and is None if it has no targets. `target` names a column or array. `split` defaults to "train".
    """
    return read_request(Request(file_path("path", path), target, None if split is None else str(split)))


def read_request(request: Request) -> tuple[Array, Array | None]:
    path = request.path
    if not path.exists():
        raise request.problem("there is no such file or folder. Check the path.")
    if path.is_dir() or path.suffix.lower() in (".parquet", ".pq"):
        return read_parquet(request)
    if path.suffix.lower() == ".npz":
        return read_npz(request)
    raise request.problem("widelimit reads Parquet image sets (.parquet) and NumPy archives (.npz). Convert it to one.")
