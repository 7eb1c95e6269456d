"""Free text as numbers: its n-grams, weighted by their rarity, along the directions in which the texts differ most."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from widelimit._util.checks import Array, spans
from widelimit.data.tables.columns import distinct_texts, kind_of

_TOKEN = re.compile(r"\w+|[^\w\s]")
_LETTER, _DIGIT = re.compile(r"[^\W\d_]"), re.compile(r"\d")
_LONGEST, _LENGTHS = 5000, (2, 3, 4)  # in characters, of a text and of an n-gram
_FEWEST_TEXTS, _MANY_TEXTS, _MOST_TEXTS = 20, 300, 4000
_MOST_GRAMS, _MOST_DIRECTIONS, _TEXTS_PER_DIRECTION = 6000, 128, 4


def is_free_text(column: pd.Series) -> bool:
    """Words that seldom repeat. Codes such as A017 are none: in a sorted file they would give the target away."""
    if kind_of(column) != "category" or isinstance(column.dtype, pd.CategoricalDtype):
        return False
    texts = [text for text in distinct_texts(column)[1] if text]
    if len(texts) < max(_FEWEST_TEXTS, min(_MANY_TEXTS, column.count() / 2)):
        return False
    wordy = [bool(_LETTER.search(text)) and (len(text.split()) > 2 or not _DIGIT.search(text)) for text in texts]
    return sum(wordy) > len(texts) / 2


def _grams(text: str) -> list[str]:
    """Words, pairs of words and pieces of words. Model files name them, so the rule must stay as it is."""
    words = _TOKEN.findall(text[:_LONGEST].casefold())
    padded = [f" {word} " for word in words]
    pieces = [word[at : at + size] for word in padded for size in _LENGTHS for at in range(len(word) - size + 1)]
    return list({*padded, *pieces, *map(" ".join, itertools.pairwise(words))})


def _marks(texts: Sequence[str], grams: Sequence[str]) -> csr_array:
    numbers = {gram: at for at, gram in enumerate(grams)}
    found = [sorted(numbers[gram] for gram in _grams(text) if gram in numbers) for text in texts]
    columns = np.array([at for row in found for at in row], np.int64)
    return csr_array((np.ones(len(columns)), columns, np.cumsum([0, *map(len, found)])), (len(texts), len(grams)))


class TextEncoding(NamedTuple):
    """The fields are part of the file format."""

    name: str
    grams: tuple[str, ...]
    directions: Array  # a row for each n-gram

    @classmethod
    def learn(cls, column: pd.Series) -> Self:
        """It sees no targets, so held-out rows stay unknown to the model."""
        from sklearn.preprocessing import normalize  # only here, so that a prediction starts sooner
        from sklearn.utils.extmath import randomized_svd

        texts = sorted(distinct_texts(column)[1])
        texts = [texts[at] for at in np.random.default_rng(0).permutation(len(texts))[:_MOST_TEXTS]]
        counts = Counter(gram for text in texts for gram in _grams(text))
        commonest = sorted(counts, key=lambda gram: (-counts[gram], gram))[:_MOST_GRAMS]
        grams = tuple(gram for gram in commonest if counts[gram] > 1) or tuple(commonest)
        rarities = 1 + np.log(len(texts) / np.array([counts[gram] for gram in grams]))
        count = min(_MOST_DIRECTIONS, len(texts) // _TEXTS_PER_DIRECTION, len(grams))
        directions = randomized_svd(normalize(_marks(texts, grams) * rarities), count, n_iter=3, random_state=0)[2]
        return cls(str(column.name), grams, (directions * rarities).T.astype(np.float32, order="C"))

    def outputs(self, column: pd.Series) -> Array:
        """Rows of length 1, as those of categories are, or NaN for a text with no known n-gram."""
        (codes, texts), directions = distinct_texts(column), self.directions.astype(np.float64)
        rows = np.vstack([_marks(texts[at], self.grams) @ directions for at in spans(len(texts), _MOST_TEXTS)])
        lengths = np.linalg.norm(rows, axis=1, keepdims=True)
        return (rows / np.where(lengths > 0, lengths, np.nan))[codes]
