"""Parquet tables, and image sets in the layout of the Hugging Face hub."""

import io
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from widelimit._util.checks import Array
from widelimit._util.memory import budget, require
from widelimit.data.images.decoding import decoded, is_picture, size_of
from widelimit.data.images.shaping import common_size, stacked
from widelimit.data.limits import MOST_COLUMNS, at_most
from widelimit.data.request import Data, Request
from widelimit.data.shards import partitions, shard_paths

DASK_INDEX = "__null_dask_index__"


def read_parquet(request: Request, files: Sequence[Path] = ()) -> Data:
    """`files` are the Parquet files in the request's folder, if it names one."""
    shards, count, size = [], 0, 0
    for shard in (replace(request, path=path) for path in shard_paths(request, files)):
        with _opened(shard) as file:
            at_most(MOST_COLUMNS, file.metadata.num_columns, "columns", shard.path, "Samples must be rows.")
            shards += [shard] if file.metadata.num_rows else []
            count, size = count + file.metadata.num_rows, size + file.metadata.num_rows * file.metadata.num_columns
    if not count:
        raise request.problem("it has no rows.")
    with _opened(shards[0]) as file:
        column = _image_column(shards[0], file)
    if column is None:
        require(32 * size, budget(None), f"Reading {request.path}", "Use fewer rows or columns.")
        return _table(request, shards)

    targets = []
    for shard in shards:
        with _opened(shard) as file:
            if _image_column(shard, file) != column:
                raise request.problem("its files do not all have the same columns. Keep one data set in a folder.")
            targets.append(_targets(shard, file, column, partitions(request, shard.path)))
    if len({None if part is None else part.dtype.kind == "U" for part in targets}) > 1:
        raise request.problem("its files do not all have the same kind of target. Keep one data set in a folder.")
    common = common_size([size_of(*cell) for cell in _encoded(shards, column)], request.size, request.shrink)
    images = stacked((decoded(*cell) for cell in _encoded(shards, column)), count, common)
    return Data(images, None if targets[0] is None else np.concatenate(targets), request.target)  # type: ignore[arg-type]


def _encoded(shards: list[Request], column: str) -> Iterator[tuple[io.BytesIO, str]]:
    """Each image's bytes, and its name in a message."""
    for shard in shards:
        with _opened(shard) as file:
            cells = (cell for batch in file.iter_batches(256, columns=[column]) for cell in batch[0].to_pylist())
            for row, cell in enumerate(cells):
                if not (encoded := cell["bytes"] if isinstance(cell, dict) else cell):
                    raise shard.problem(f"row {row} holds no image. Embed the image's bytes, or remove the row.")
                yield io.BytesIO(encoded), f"{shard.path}: the image in row {row}"


def _table(request: Request, shards: list[Request]) -> Data:
    import pandas as pd

    from widelimit.data.tables.reading import table_data

    frames, index = [], {DASK_INDEX}
    for shard in shards:
        with _opened(shard) as file:
            columns = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
            frame = file.read(columns=columns).to_pandas(ignore_metadata=True, date_as_object=False)
            for name, classes in _class_names(shard, file.schema_arrow).items():
                if name in frame and frame[name].dtype.kind in "if":
                    frame[name] = frame[name].map(dict(enumerate(classes))).astype("category")
            index |= _index_names(shard, file.schema_arrow)
        for name, value in partitions(request, shard.path).items():
            if name not in frame:
                frame[name] = pd.Series(value, frame.index, object)
        frames.append(frame)
    if len({frozenset(frame.columns) for frame in frames}) > 1:
        raise request.problem("its files do not all have the same columns. Keep one data set in a folder.")
    return table_data(request, pd.concat(frames, ignore_index=True), index=index)


@contextmanager
def _opened(shard: Request) -> Iterator[Any]:
    try:
        with pq.ParquetFile(shard.path) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise shard.problem(f"it cannot be read as Parquet ({error}). Copy or download it again.") from None


def _image_column(shard: Request, file: Any) -> str | None:
    def holds_images(name: str, kind: Any) -> bool:
        if pa.types.is_struct(kind):
            return kind.get_field_index("bytes") >= 0
        if not (pa.types.is_binary(kind) or pa.types.is_large_binary(kind)):
            return False
        return any(map(is_picture, filter(None, next(file.iter_batches(8, columns=[name]))[0].to_pylist())))

    columns = [
        field.name
        for field in file.schema_arrow
        if field.name not in shard.ignore and holds_images(field.name, field.type)
    ]
    if len(columns) > 1:
        raise shard.problem(f"it has several columns of encoded images: {', '.join(columns)}. Keep one.")
    return columns[0] if columns else None


def _index_names(shard: Request, schema: Any) -> set[str]:
    """The columns in which pandas, or a tool like it, stored its rows' labels. A range is stored without a column."""
    try:
        return {name for name in (schema.pandas_metadata or {}).get("index_columns", ()) if isinstance(name, str)}
    except (ValueError, AttributeError, TypeError) as error:
        raise shard.problem(f"pandas' metadata in it is damaged ({error}). Save it again.") from None


def _class_names(shard: Request, schema: Any) -> dict[str, list[str]]:
    try:
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
        return {name: f["names"] for name, f in features.items() if isinstance(f, dict) and f.get("names")}
    except (ValueError, AttributeError) as error:
        raise shard.problem(f"the class names in its metadata are damaged ({error}). Download it again.") from None


def _targets(shard: Request, file: Any, image_column: str, folders: dict[str, str | None]) -> Array | None:
    stored, names = file.schema_arrow.names, _class_names(shard, file.schema_arrow)
    others = [name for name in dict.fromkeys([*stored, *folders]) if name != image_column]
    target = shard.choose_target(others, [name for name in names if name in others])
    if target is None:
        return None
    if target in stored:
        column = file.read(columns=[target])[0]
    else:
        column = pa.repeat(folders[target], file.metadata.num_rows)
        if shard.target_kind == "number" or (target in names and (folders[target] or "").isdigit()):
            with suppress(pa.ArrowInvalid):  # text is refused as a regression's target later
                column = column.cast(pa.int64() if target in names else pa.float64())
    if column.null_count == len(column):
        return None
    if column.null_count:
        raise shard.problem(f"row {column.to_pylist().index(None)} has no '{target}'. Fill it in or remove the row.")
    try:
        values = np.array(column.to_pylist())
    except ValueError:
        values = np.array(None)
    if values.dtype.kind not in "biufU":
        raise shard.problem(f"the target '{target}' holds {column.type}, not numbers or text. Choose another.")
    if target not in names or values.dtype.kind != "i":
        return values
    if (values == -1).all():  # the hub's mark of a split whose labels are withheld
        return None
    if len(bad := np.flatnonzero((values < 0) | (values >= len(names[target])))):
        raise shard.problem(f"row {bad[0]} has the label {values[bad[0]]}, which names no class. Remove the row.")
    counts = Counter(names[target])  # two classes may share a name
    return np.array([f"{name} ({at})" if counts[name] > 1 else name for at, name in enumerate(names[target])], str)[
        values
    ]
