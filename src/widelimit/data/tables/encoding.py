"""A table as numbers. scikit-learn's transformers learn the encoding, and it is kept as plain data of our own."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from widelimit._util.arguments import argument
from widelimit._util.checks import Array
from widelimit._util.errors import WidelimitError
from widelimit._util.memory import budget, require
from widelimit._util.saved import Saved
from widelimit.data.limits import MOST_CATEGORIES, MOST_COLUMNS, at_most
from widelimit.data.request import Conventions, listed
from widelimit.data.tables.columns import check_finite, distinct_texts, kind_of, typed
from widelimit.data.tables.free_text import TextEncoding, is_free_text
from widelimit.data.tables.spellings import caseless, positions
from widelimit.data.tables.strays import believable_ranges, pulled_in, stray_remedy

_log = logging.getLogger(__name__)
_MOST_ENCODED_CATEGORIES = 300  # of a column; the rarer ones count as unseen
_QUANTILES, _SKEWED = 33, 1.5
_FEWEST_ROWS_FOR_IDENTIFIERS = 10
_IDENTIFIER = re.compile(
    r"(?i:(.*[ _.-])?(id|uid|uuid|key)|id[ _.-].*|index|idx|row[ _.]?(names?|number)?|no\.?|nr\.?|#|unnamed.*)"
    r"|.*[a-z]I[dD]"
)
_TIME = re.compile(r"(?i)time|day|week|month|year|period|step|epoch|hour|age|^[tx]$")
_CYCLES = (365.2425, 7, 1)  # days
_MEASURES = {"number": 1, "date": 1 + 2 * len(_CYCLES)}  # of a column of each kind that has any


def as_frame(table: ArrayLike | pd.DataFrame, names: tuple[str, ...] | None = None) -> pd.DataFrame:
    """With text as the columns' names. Those of an array are `names`, or else their numbers."""
    if not isinstance(table, pd.DataFrame):
        array = table if isinstance(table, np.ndarray) else np.asarray(table, object)
        if array.ndim != 2:
            raise WidelimitError(
                f"X must be a data frame, or have shape (n, {len(names) if names else 'columns'}), not {array.shape}."
            )
        table = pd.DataFrame(array, columns=names).infer_objects()
    at_most(MOST_COLUMNS, table.shape[1], "columns", "The table", "Samples must be rows.")
    if not table.size:
        lacks = "feature" if len(table) else "sample"
        raise WidelimitError(  # scikit-learn's words follow ours
            f"The table has {len(table)} rows and {table.shape[1]} columns beside any target: 0 {lacks}(s) "
            f"(shape={table.shape}) while a minimum of 1 is required."
        )
    frame = table.set_axis([str(name) for name in table.columns], axis=1)
    if frame.columns.has_duplicates:
        raise WidelimitError(f"Two columns are called '{frame.columns[frame.columns.duplicated()][0]}'. Rename one.")
    if any(dtype.kind == "c" for dtype in frame.dtypes):
        raise WidelimitError("The table holds complex numbers. Give their two parts a column each.")
    return frame


@dataclass(frozen=True, eq=False)
class TableEncoding(Saved):
    """A measure is a number, or a date's day or its place in a cycle. The fields are part of the file format."""

    all_names: tuple[str, ...]
    named: bool  # False if it was fitted on an array
    identifiers: tuple[str, ...]  # by which a prediction can be joined to its row, free text included
    names: tuple[str, ...]
    kinds: tuple[str, ...]
    categories: tuple[tuple[str, ...], ...]  # of each column of that kind; "" is a missing cell
    medians: Array  # of the measures
    flagged: Array  # the measures that get a column for "is missing"
    ranked: Array  # the skewed measures, which get a column of their rank
    quantiles: Array
    mean: Array  # of each output
    gains: Array  # 0 for an output that is left out
    ranges: Array | None  # to which the measures' strays are pulled in; each then gets a column of marks
    texts: tuple[tuple[Any, ...], ...] = ()  # each a `TextEncoding`, of a column of the kind "text" or "category"

    _added: ClassVar = {"ranges": None, "texts": ()}

    @classmethod
    def learn(
        cls,
        table: ArrayLike | pd.DataFrame,
        keep: Sequence[str],
        weights: Array,
        targets: Array | None,
        *,
        tries_text: bool = False,
    ) -> Self:
        """From the rows whose weight is not 0. With their `targets`, it pulls in strays that those do not explain.

        It encodes the free text that `keep` names, and with `tries_text` any other too.
        """
        from sklearn.impute import SimpleImputer  # only here, so that a prediction starts sooner
        from sklearn.preprocessing import QuantileTransformer, StandardScaler

        used = weights > 0
        everything, weights = typed(as_frame(table), {})[0][used], weights[used]
        frame, identifiers, free = _informative(everything, keep, isinstance(table, pd.DataFrame), tries_text)
        kinds = tuple(
            "text" if name in free and _is_only_text(column) else kind_of(column) for name, column in frame.items()
        )
        texts = tuple(tuple(TextEncoding.learn(frame[name])) for name in free)
        naming = {*identifiers, *(name for name, kind in zip(frame, kinds, strict=True) if kind == "text")}
        counts, identifiers = Counter(kinds), tuple(name for name in everything if name in naming)
        _log.info(
            "Columns: %d of numbers, %d of categories, %d of dates%s.",
            *(counts[k] for k in ("number", "category", "date")),
            f", {counts['text']} of free text" * bool(counts["text"]),
        )
        categories = tuple(
            _categories(frame[name]) for name, kind in zip(frame, kinds, strict=True) if kind == "category"
        )
        measures, medians, quantiles = _measures(frame), np.empty(0), np.empty((_QUANTILES, 0))
        flagged, ranked = np.flatnonzero(np.isnan(measures).any(axis=0)), np.empty(0, np.int64)
        ranges = None if targets is None else believable_ranges(measures, targets[used])
        measures = _without_strays(frame, measures, ranges, warn=True)
        if measures.size:
            imputer = SimpleImputer(strategy="median").fit(measures)
            medians, measures = imputer.statistics_, imputer.transform(measures)
            standard = StandardScaler().fit_transform(measures, sample_weight=weights)
            skewed = np.abs(np.average(standard**3, axis=0, weights=weights)) > _SKEWED
            ranked = np.array([at for at in np.flatnonzero(skewed) if len(np.unique(measures[:, at])) > 2], np.int64)
        if len(ranked):
            ranks = QuantileTransformer(n_quantiles=min(_QUANTILES, len(frame)), subsample=None)
            quantiles = ranks.fit(measures[:, ranked]).quantiles_
        layout = tuple(everything.columns), isinstance(table, pd.DataFrame), identifiers, tuple(frame.columns), kinds
        unscaled = cls(*layout, categories, medians, flagged, ranked, quantiles, np.zeros(1), np.ones(1), ranges, texts)
        outputs = unscaled._outputs(frame, warn=False)
        scaler = StandardScaler().fit(outputs, sample_weight=weights)
        gains, varies = 1 / scaler.scale_, np.nanmax(outputs, axis=0) > np.nanmin(outputs, axis=0)
        # Marks keep their size, so that two categories lie as far apart as two typical numbers, however rare they are.
        gains[len(medians) + len(ranked) :] = 1
        return replace(unscaled, mean=scaler.mean_, gains=gains * varies)

    @property
    def columns(self) -> dict[str, str]:
        """The kind of each one that is used."""
        return dict(zip(self.names, self.kinds, strict=True))

    @property
    def dropped(self) -> list[str]:
        used = set(self.names)
        return [name for name in self.all_names if name not in used]

    @property
    def groups(self) -> Array:
        """For each output of `transform`, a number that the categories, or the text, of one column share."""
        return np.unique(np.repeat(np.arange(len(self._sizes)), self._sizes)[self.gains > 0], return_inverse=True)[1]

    @property
    def sources(self) -> Array:
        """For each output of `transform`, the place of its column in `all_names`."""
        places = np.array(positions(self.names, self.all_names), np.int64)
        measures = places.repeat([_MEASURES.get(kind, 0) for kind in self.kinds])
        marks = measures[: 0 if self.ranges is None else None]
        parts = [
            measures,
            measures[self.ranked],
            measures[self.flagged],
            marks,
            places[np.isin(self.kinds, "category")],
        ]
        parts.append(np.array(positions(self.text_names, self.all_names), np.int64))
        return np.concatenate(parts).repeat(self._sizes)[self.gains > 0]

    @property
    def are_ranks(self) -> Array:
        """For each output of `transform`."""
        return np.isin(np.flatnonzero(self.gains > 0) - len(self.medians), np.arange(len(self.ranked)))

    @property
    def _sizes(self) -> list[int]:
        singles = len(self.medians) * (1 if self.ranges is None else 2) + len(self.ranked) + len(self.flagged)
        return [1] * singles + list(map(len, self.categories)) + [text.directions.shape[1] for text in self._texts]

    @property
    def _texts(self) -> list[TextEncoding]:
        return [TextEncoding(*fields) for fields in self.texts]

    @property
    def text_names(self) -> list[str]:
        return [text.name for text in self._texts]

    @property
    def text_width(self) -> int:
        return sum(text.directions.shape[1] for text in self._texts)

    def without_text(self, name: str) -> tuple[Self, Array]:
        """With no n-grams of that column, and a mask of the outputs of `transform` that are left."""
        at = self.text_names.index(name)
        left = np.repeat(np.arange(-len(self._sizes), 0) != at - len(self.texts), self._sizes)
        result = replace(
            self, texts=self.texts[:at] + self.texts[at + 1 :], mean=self.mean[left], gains=self.gains[left]
        )
        if self.columns[name] == "text":
            columns = {other: kind for other, kind in self.columns.items() if other != name}
            result = replace(result, names=tuple(columns), kinds=tuple(columns.values()))
        return result, left[self.gains > 0]

    def weighted(self, weights: Array) -> Self:
        """With each output of `transform` multiplied by a positive weight."""
        gains = self.gains.copy()
        gains[gains > 0] *= weights
        return replace(self, gains=gains)

    def transform(
        self, table: ArrayLike | pd.DataFrame, usual: Sequence[str | None] = (), *, warn: bool = True
    ) -> Array:
        frame = as_frame(table, self.all_names)
        if levels := [name for name in frame.index.names if name in self.names and name not in frame]:
            frame = frame.reset_index(levels)  # another reader may have given the same index as a column
        if not self.named and frame.shape[1] == len(self.all_names):
            frame = frame.set_axis(self.all_names, axis=1)
        found = positions(self.names, list(frame.columns), caseless)
        if absent := [name for name, at in zip(self.names, found, strict=True) if at < 0]:
            raise WidelimitError(
                f"The model needs the column(s) {listed(absent)}, but the table has only {listed(frame.columns)}. "
                "Add them. Their cells may be empty."
            )
        frame = typed(frame.iloc[:, found].set_axis(self.names, axis=1), self.columns, usual=Conventions(*usual))[0]
        used = self.gains > 0
        # An unseen category or text is NaN here, and so becomes the average one.
        return np.nan_to_num((self._outputs(frame, warn=warn)[:, used] - self.mean[used]) * self.gains[used])

    def _outputs(self, frame: pd.DataFrame, *, warn: bool) -> Array:
        require(32 * len(frame) * sum(self._sizes), budget(None), "Encoding the table", "Use fewer rows or columns.")
        measures = _without_strays(frame, given := _measures(frame), self.ranges, warn=warn)
        missing = np.isnan(measures)
        measures = np.where(missing, self.medians, measures)
        ranks = [_rank(measures[:, at], knots) for at, knots in zip(self.ranked, self.quantiles.T, strict=True)]
        parts = [measures, *ranks, missing[:, self.flagged]]
        if self.ranges is not None:  # that a number was far out may be just what tells
            parts.append(np.where(missing, 0, np.sign(given - measures)))
        columns = (name for name, kind in self.columns.items() if kind == "category")
        for name, known in zip(columns, self.categories, strict=True):
            codes, texts = distinct_texts(frame[name])
            found = np.array(positions(texts, known))
            if warn and (unseen := [text for text, at in zip(texts, found, strict=True) if at < 0 and text]):
                _log.warning("The column '%s' has categories that the model lacks: %s.", name, listed(unseen, 3))
            parts.append(np.where(found[codes, None] < 0, np.nan, found[codes, None] == np.arange(len(known))))
        return np.column_stack(parts + [text.outputs(frame[text.name]) for text in self._texts])


def _informative(
    frame: pd.DataFrame, keep: Sequence[str], named: bool, tries_text: bool
) -> tuple[pd.DataFrame, tuple[str, ...], list[str]]:
    """The columns that are used, and the names of the identifiers and of the free text."""
    if -1 in (kept := positions(keep, list(frame.columns), caseless)):
        raise WidelimitError(
            f"{argument('keep')} names no column: '{keep[kept.index(-1)]}'. There are: {listed(frame.columns)}."
        )
    if len(frame) == 1:
        raise WidelimitError("The table has one sample, so there is nothing to learn from. Add rows.")
    constant = [name for name, column in frame.items() if _is_constant(column)]
    varying = frame.drop(columns=constant)
    tried = (
        name for name in varying if name in frame.columns[kept] or (tries_text and not _IDENTIFIER.fullmatch(name))
    )
    free = [name for name in tried if is_free_text(varying[name])]
    identifiers = [
        str(name)
        for name, column in varying.items()
        if name not in (*frame.columns[kept], *free) and _is_identifier(column, named and varying.shape[1] > 1)
    ]
    reasons = "constant", f"row identifiers or free text. Name one with {argument('keep')} to keep it"
    for names, reason in zip((constant, identifiers), reasons, strict=True):
        if names:
            _log.warning("Dropping %s: %s.", listed(names), reason)
    if len(identifiers) == varying.shape[1]:
        raise WidelimitError("Every column is constant or identifies its row, so there is nothing to learn from.")
    return varying.drop(columns=identifiers), tuple(identifiers), free


def _is_only_text(column: pd.Series) -> bool:
    """Free text that repeats is categories too."""
    return _is_identifier(column, False) or column.nunique(dropna=False) > MOST_CATEGORIES


def _is_constant(column: pd.Series) -> bool:
    return len(distinct_texts(column)[1]) < 2 if kind_of(column) == "category" else column.nunique(dropna=False) < 2


def _is_identifier(column: pd.Series, even_numbers: bool) -> bool:
    present, name = column.dropna(), str(column.name)
    if kind_of(column) == "category":
        distinct = present.nunique()
        return distinct == len(column) or (distinct >= max(0.95 * len(present), _FEWEST_ROWS_FOR_IDENTIFIERS))
    if column.dtype.kind not in "iuf" or not even_numbers or not present.is_unique or len(present) < len(column):
        return False
    values = present.to_numpy(float)
    if np.any(values != np.round(values)):
        return False
    counts_rows = values[0] in (0, 1) and len(values) >= _FEWEST_ROWS_FOR_IDENTIFIERS and np.all(np.diff(values) > 0)
    counts_rows = counts_rows and np.median(np.diff(values)) == 1  # rows may have been removed
    return bool(_IDENTIFIER.fullmatch(name) or (counts_rows and not _TIME.search(name)))


def _categories(column: pd.Series) -> tuple[str, ...]:
    from sklearn.preprocessing import OneHotEncoder

    codes, texts = distinct_texts(column)
    remedy = f"Remove it, or read the file with {argument('ignore', column.name)}."
    at_most(MOST_CATEGORIES, len(texts), "categories", f"The column '{column.name}'", remedy)
    encoder = OneHotEncoder(max_categories=_MOST_ENCODED_CATEGORIES + 1).fit(codes[:, None])
    if (rare := encoder.infrequent_categories_[0]) is not None:
        _log.warning("The column '%s' keeps its %d commonest categories.", column.name, _MOST_ENCODED_CATEGORIES)
    return tuple(sorted(texts[at] for at in np.setdiff1d(encoder.categories_[0], [] if rare is None else rare)))


def _measures(frame: pd.DataFrame) -> Array:
    parts = [np.empty((len(frame), 0))]
    for _, column in frame.items():
        if kind_of(column) == "number":
            column = column.dt.total_seconds() / 3600 if column.dtype.kind == "m" else column
            parts.append(column.to_numpy(float, na_value=np.nan))
            check_finite(column, parts[-1])
        elif kind_of(column) == "date":
            moments = pd.to_datetime(column, utc=True).dt.tz_localize(None).to_numpy("datetime64[us]")
            days = (moments - np.datetime64("2000-01-01")) / np.timedelta64(1, "D")
            angles = [2 * np.pi * (days % cycle) / cycle for cycle in _CYCLES]
            # Rounded, or a time of day that never changes would vary by rounding error.
            parts += [days, *(wave(angle).round(6) for angle in angles for wave in (np.sin, np.cos))]
    return np.column_stack(parts)


def _without_strays(frame: pd.DataFrame, measures: Array, ranges: Array | None, *, warn: bool) -> Array:
    tame = measures if ranges is None else pulled_in(measures, ranges)
    rows, places = np.nonzero(np.abs(tame - measures) > 0) if warn else ((), ())
    if len(rows):
        names = frame.columns.repeat([_MEASURES.get(kind_of(column), 0) for _, column in frame.items()])[places]
        cells = listed([f"{frame[name].iloc[row]} in '{name}'" for row, name in zip(rows, names, strict=True)], 3)
        _log.warning("Values far from the rest of their column are marked and pulled in: %s. %s", cells, stray_remedy())
    return tame


def _rank(values: Array, knots: Array) -> Array:
    """From 0 to 1. Equal knots share their mean rank."""
    distinct, groups = np.unique(knots, return_inverse=True)
    return np.interp(values, distinct, np.bincount(groups, np.linspace(0, 1, len(knots))) / np.bincount(groups))
