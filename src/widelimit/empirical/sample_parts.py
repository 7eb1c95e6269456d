"""Which parts of a Dataset's sample are a module's inputs, and which is its label."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from torch import nn

from widelimit._util.errors import WidelimitError

_LABEL_KEYS = ("labels", "label")


class Parts(NamedTuple):
    """It knows the arguments of `forward`."""

    positional: list[str]  # "*" stands for any further ones
    required: int
    keywords: set[str]
    takes_any_keyword: bool

    @classmethod
    def of(cls, module: nn.Module) -> Self:
        arguments = inspect.signature(module.forward).parameters.values()
        leading = [one for one in arguments if one.kind < one.VAR_POSITIONAL]
        return cls(
            [one.name for one in leading] + ["*" for one in arguments if one.kind == one.VAR_POSITIONAL],
            max(1, sum(one.default is one.empty for one in leading)),
            {one.name for one in arguments},
            any(one.kind == one.VAR_KEYWORD for one in arguments),
        )

    def inputs(self, batch: Any) -> object:
        return self.split(batch)[0]

    def split(self, batch: Any) -> tuple[Any, Any]:
        """The inputs, and the label or None. Other parts, such as an index or a path, are left out."""
        if isinstance(batch, Mapping):
            label = next((batch[key] for key in _LABEL_KEYS if key in batch), None)
            return self._of_keys({key: part for key, part in batch.items() if key not in _LABEL_KEYS}), label
        if not isinstance(batch, tuple | list):
            return batch, None
        count = 1 if isinstance(batch[0], tuple | list | Mapping) and self.required == 1 else self._count(batch)
        return batch[0] if count == 1 else tuple(batch[:count]), batch[count] if count < len(batch) else None

    def _of_keys(self, parts: dict[str, Any]) -> object:
        kept = {key: part for key, part in parts.items() if key in self.keywords or not _is_one_value(part)}
        if parts.keys() & self.keywords:
            return parts if self.takes_any_keyword else kept
        return next(iter(kept.values())) if len(kept) == 1 and not self.takes_any_keyword else parts

    def _count(self, parts: Sequence[Any]) -> int:
        for at in range(self.required, len(parts)):
            place = self.positional[at] if at < len(self.positional) else "*" * ("*" in self.positional)
            if not place or _is_one_value(parts[at]):
                return at
            shape = tuple(np.shape(parts[at]))
            if "mask" not in place or shape != tuple(np.shape(parts[0]))[: len(shape)] or _is_float(parts[at]):
                raise WidelimitError(
                    f"Part {at} of a sample (counting from 0) may be its label, or the argument {place!r} of forward. "
                    "Make each sample a dict of forward's arguments, or put its inputs in a tuple: ((x,), label)."
                )
        return len(parts)


def _is_one_value(part: Any) -> bool:
    """For each sample of a batch."""
    if isinstance(part, tuple | list):
        return all(isinstance(one, str) for one in part)
    return not isinstance(part, Mapping) and math.prod(np.shape(part)[1:]) == 1


def _is_float(part: Any) -> bool:
    return "float" in str(getattr(part, "dtype", ""))
