"""An audit in the terms of the user's file, for the list and the page alike."""

import math
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from widelimit._util.checks import Array
from widelimit.auto.auditing import Audit
from widelimit.data.request import Data
from widelimit.data.tables.spellings import cell_text, unpadded

DISPUTED_ERROR = 4  # times the usual one. A normal error exceeds it once in 16,000.


class Findings(NamedTuple):
    """The arrays have a value for each sample."""

    data: Data
    audit: Audit
    labels: Array  # as the file spells them
    suggestions: Array
    disputed: Array
    conflicts: Array  # whether its set of copies has several labels

    @classmethod
    def of(cls, data: Data, audit: Audit) -> Self:
        assert data.y is not None
        targets = data.y.reshape(len(data.y), -1)
        y = targets[np.arange(len(data.y)), audit.targets]
        labels = _spelled(data, y)
        if audit.classifies:
            disputed = audit.suggestions != y
            commonest = pd.DataFrame({"y": y, "label": labels}).value_counts().index.to_frame(index=False)
            spellings = commonest.drop_duplicates("y").set_index("y")["label"]
            suggestions = np.where(disputed, spellings.reindex(audit.suggestions).to_numpy(object), labels)
        else:
            disputed = audit.scores > DISPUTED_ERROR
            suggestions = np.empty(len(y), object)
            percent = all(isinstance(label, str) and "%" in label for label in labels[y != 0]) and bool(y.any())
            for at, column in enumerate(targets.T):
                own = audit.targets == at
                suggestions[own] = _rounded(audit.suggestions[own], column, data.conventions.number == ",", percent)
        return cls(data, audit, labels, suggestions, disputed, audit.duplicates.differ_in(data.y))

    @property
    def has_several_targets(self) -> bool:
        return np.size(self.data.y) > len(self.labels)  # type: ignore[arg-type]

    @property
    def warning(self) -> str | None:
        """A model that has learned nothing may dispute every label, since leaving one out makes its class rarer."""
        if not self.audit.classifies or not self.disputed.any():
            return None
        if np.count_nonzero(~self.disputed) > np.unique(np.asarray(self.data.y), return_counts=True)[1].max():
            return None
        return "The model agrees with no more labels than guessing the commonest class would, so its doubts say little."

    @property
    def set_numbers(self) -> Array:
        """From 1, with the sets whose labels differ first and then the most suspect. A sample with no copy has 0."""
        duplicates, ranking = self.audit.duplicates, self.audit.ranking
        paired = ranking[duplicates.partners[ranking] >= 0]
        paired, numbers = paired[np.argsort(~self.conflicts[paired], kind="stable")], np.zeros(len(ranking), int)
        numbers[paired] = 1 + pd.factorize(duplicates.sets[paired])[0]
        return numbers

    @property
    def counts(self) -> dict[str, int]:
        numbers = self.set_numbers
        return {
            "n": len(numbers),
            "disputed": int(self.disputed.sum()),
            "duplicate_sets": int(numbers.max()),
            "conflicting_sets": int(numbers[self.conflicts].max(initial=0)),
        }


def _spelled(data: Data, y: Array) -> Array:
    """Numbers that the file writes plainly stay numbers, for a workbook's sake."""
    values = [str(one) if isinstance(one, bool) else one for one in y.tolist()]
    if y.dtype.kind == "f":  # with the digits of their own precision
        values = [int(one) if one.is_integer() and abs(float(one)) < 1e15 else float(str(one)) for one in y]
    if (spelled := data.target_texts) is None:
        return np.array(values, object)
    texts = spelled.tolist()
    return np.array(values if texts == [unpadded(cell_text(one)) for one in values] else texts, object)


def _rounded(values: Array, y: Array, comma: bool, percent: bool) -> Array:
    """To about a thousandth of the distance between the labels' quartiles, or else of their range."""
    scale = 100.0 if percent else 1.0
    spread = np.ptp(np.quantile(scale * y, [0.25, 0.75])) or np.ptp(scale * y) or 1
    numbers = [round(scale * value, 3 - math.floor(math.log10(spread))) + 0.0 for value in values.tolist()]
    if not (comma or percent):
        return np.array(numbers, object)
    return np.array([str(number).replace(".", "," if comma else ".") + "%" * percent for number in numbers], object)
