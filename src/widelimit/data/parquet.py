"""Parquet, as one file or a folder of shards: tables, and images, tokens or graphs in the Hugging Face hub's layout."""

import io
import json
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from widelimit._util.checks import Array
from widelimit.data.images.decoding import is_picture
from widelimit.data.images.pictures import Pictures
from widelimit.data.limits import MOST_COLUMNS, at_most
from widelimit.data.request import SHARD, SPLIT, SPLIT_WORDS, Data, Inputs, Request, listed, split_of
from widelimit.data.tables.reading import table_data
from widelimit.data.unequal import LIST_COLUMNS, from_lists

DASK_INDEX = "__null_dask_index__"
_OTHER_COLUMNS = "its files do not all have the same columns. Keep one data set in a folder."
_log = logging.getLogger(__name__)
_PARTITION = re.compile(r"([^=]+)=(.*)")
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_BYTES_PER_LISTED_VALUE = 64  # as a Python object, and in an array
_BUFFER_BYTES = 1 << 20  # without one, a whole group of rows is read at once
_BAD_METADATA = (ValueError, AttributeError, TypeError)


def read_parquet(request: Request, files: Sequence[Path] = ()) -> Data:
    """`files` are the Parquet files in the request's folder, if it names one."""
    shards, count, size = [], 0, 0
    for shard in (request.at(path) for path in (_shard_paths(request, files) if files else [request.path])):
        with _opened(shard) as file:
            at_most(MOST_COLUMNS, file.metadata.num_columns, "columns", shard.path, "Samples must be rows.")
            shards += [shard] if file.metadata.num_rows else []
            count, size = count + file.metadata.num_rows, size + file.metadata.num_rows * file.metadata.num_columns
    if not count:
        raise request.problem("it has no rows.")
    with _opened(shards[0]) as file:
        columns = _input_columns(shards[0], file)
    if not columns:
        request.require_memory(32 * size, "Use fewer rows or columns.")
        return _table(request, shards)

    targets = []
    for shard in shards:
        with _opened(shard) as file:
            if _input_columns(shard, file) != columns:
                raise request.problem(_OTHER_COLUMNS)
            targets.append(_targets(shard, file, columns, _partitions(request, shard.path)))
    if len({None if part is None else part.dtype.kind == "U" for part in targets}) > 1:
        raise request.problem("its files do not all have the same kind of target. Keep one data set in a folder.")
    x = _lists(request, shards, columns) if isinstance(columns, tuple) else _images(request, shards, columns, count)
    return Data(x, None if targets[0] is None else np.concatenate(targets), request.target)  # type: ignore[arg-type]


def _images(request: Request, shards: list[Request], column: str, count: int) -> Inputs:
    return Pictures(lambda: _encoded(shards, column), np.arange(count)).as_requested(request)


def _lists(request: Request, shards: list[Request], columns: tuple[str, ...]) -> Array:
    cells: list[list[object]] = [[] for _ in columns]
    for shard in shards:
        with _opened(shard) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            values = sum(group.column(at).num_values for group in groups for at in range(group.num_columns))
            shard.require_memory(_BYTES_PER_LISTED_VALUE * values, "Use fewer rows.")
            for found, name in zip(cells, columns, strict=True):
                found += file.read(columns=[name])[0].to_pylist()
    _log.info("The inputs are in %s. No other column is one.", " and ".join(columns))
    return from_lists(request, columns, cells)


def _encoded(shards: list[Request], column: str) -> Iterator[tuple[io.BytesIO, str]]:
    """Each image's bytes, and its name in a message."""
    for shard in shards:
        with _opened(shard) as file:
            cells = (cell for batch in file.iter_batches(16, columns=[column]) for cell in batch[0].to_pylist())
            for row, cell in enumerate(cells):
                if not (encoded := cell["bytes"] if isinstance(cell, dict) else cell):
                    raise shard.problem(f"row {row} holds no image. Embed the image's bytes, or remove the row.")
                yield io.BytesIO(encoded), f"{shard.path}: the image in row {row}"


def _table(request: Request, shards: list[Request]) -> Data:
    frames, index = [], {DASK_INDEX}
    for shard in shards:
        with _opened(shard) as file:
            columns = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
            frame = file.read(columns=columns).to_pandas(ignore_metadata=True, date_as_object=False)
            for name, classes in _class_names(shard, file.schema_arrow).items():
                if name in frame and frame[name].dtype.kind in "if":
                    frame[name] = frame[name].map(dict(enumerate(classes))).astype("category")
            with shard.explained("pandas' metadata in it is damaged", "Save it again.", *_BAD_METADATA):
                labels = (file.schema_arrow.pandas_metadata or {}).get("index_columns", ())
                index |= {name for name in labels if isinstance(name, str)}  # a range is stored without a column
        for name, value in _partitions(request, shard.path).items():
            if name not in frame:
                frame[name] = pd.Series(value, frame.index, object)
        frames.append(frame)
    if len({frozenset(frame.columns) for frame in frames}) > 1:
        raise request.problem(_OTHER_COLUMNS)
    return table_data(request, pd.concat(frames, ignore_index=True), index=index)


@contextmanager
def _opened(shard: Request) -> Iterator[pq.ParquetFile]:
    damage = shard.explained("it cannot be read as Parquet", "Copy or download it again.", pa.ArrowException, OSError)
    with damage, pq.ParquetFile(shard.path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
        yield file


def _input_columns(shard: Request, file: pq.ParquetFile) -> str | tuple[str, ...] | None:
    """The column of images, or the columns of lists. A table has neither."""
    lists = {field.name for field in file.schema_arrow if hasattr(field.type, "value_field")} - {*shard.ignore}
    usable = () if shard.input_names else LIST_COLUMNS  # a table's model has left them out
    return _image_column(shard, file) or next((names for names in usable if lists.issuperset(names)), None)


def _image_column(shard: Request, file: pq.ParquetFile) -> str | None:
    def holds_images(name: str, kind: pa.DataType) -> bool:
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


def _class_names(shard: Request, schema: pa.Schema) -> dict[str, list[str]]:
    with shard.explained("the class names in its metadata are damaged", "Download it again.", *_BAD_METADATA):
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
        return {name: f["names"] for name, f in features.items() if isinstance(f, dict) and f.get("names")}


def _targets(
    shard: Request, file: pq.ParquetFile, inputs: str | tuple[str, ...], folders: dict[str, str | None]
) -> Array | None:
    stored, names = file.schema_arrow.names, _class_names(shard, file.schema_arrow)
    others = [name for name in dict.fromkeys([*stored, *folders]) if name != inputs]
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
    classes = [f"{name} ({at})" if counts[name] > 1 else name for at, name in enumerate(names[target])]
    return np.array(classes, str)[values]


def _partitions(request: Request, path: Path) -> dict[str, str | None]:
    """The columns of a file such as year=2024/part-0.parquet."""
    found = filter(None, map(_PARTITION.fullmatch, path.relative_to(request.path).parts[:-1]))
    return {unquote(match[1]): None if match[2] == _NO_VALUE else unquote(match[2]) for match in found}


def _shard_paths(request: Request, files: Sequence[Path]) -> list[Path]:
    plain = {path: name for path, name in _without_partitions(request, files).items() if len(name.parts) <= 3}
    by_split: dict[str | None, list[Path]] = {}
    for path, name in plain.items():
        by_split.setdefault(split_of(name), []).append(path)
    if not by_split:
        raise request.problem("its .parquet files lie more than two folders deep. Name their folder.")
    if None in by_split and len(by_split) > 1:
        raise request.problem(f"{by_split[None][0].name} belongs to no split. Name it after one, or move it out.")
    named = [split for split in by_split if split and (len(by_split) > 1 or request.split or SPLIT.search(split))]
    paths = by_split[request.choose_split(named) or next(iter(by_split))]
    if len(paths) > 1:
        _log.info("Reading %d files, %s to %s.", len(paths), *(paths[at].relative_to(request.path) for at in (0, -1)))
    if len(folders := sorted({str(request.path / plain[path].parent) for path in paths})) > 1:
        raise request.problem(f"it holds several data sets ({listed(folders, 5)}). Name one of them.")
    columns = {tuple(_partitions(request, path)) for path in paths}
    if len(columns) > 1:
        raise request.problem(
            "its files do not all lie in partitions of the same names. Keep one data set in a folder."
        )
    if len({re.sub(r"\d+", "", path.stem) for path in paths}) > 1 and None in by_split and not any(columns):
        _log.warning("The files in %s name no splits, so all of them are one data set.", request.path)
    counts = Counter(path.parent for path in paths)
    for path in paths:
        if (match := SHARD.match(path.name)) and int(match[3]) not in (counts[path.parent], len(paths)):
            raise request.problem(
                f"the files' names promise {int(match[3])} shards, but there are {counts[path.parent]}. Copy it again."
            )
    return paths


def _without_partitions(request: Request, files: Sequence[Path]) -> dict[Path, Path]:
    """Each file's name in the folder. Partitions such as set=train and set=test are splits, and stay in it."""
    values: dict[str, set[str]] = {}
    for path in files:
        for name, value in _partitions(request, path).items():
            values.setdefault(name, set()).add(str(value).lower())
    splits = {name for name, found in values.items() if all(re.fullmatch(SPLIT_WORDS, value) for value in found)}
    splits |= {name for name, found in values.items() if {"train", "test"} <= found}

    def stays(folder: str) -> bool:
        return not (match := _PARTITION.fullmatch(folder)) or unquote(match[1]) in splits

    return {path: Path(*filter(stays, path.relative_to(request.path).parts[:-1]), path.name) for path in files}
