"""Estimators with a `client`, which is a live connection and cannot be copied."""

import copy
from typing import Any, Self

from sklearn.base import BaseEstimator


class EstimatorWithClient(BaseEstimator):
    """A clone shares the client. A pickle or a copy keeps it only if it is an address."""

    client: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "client": self.client if isinstance(self.client, str) else None}

    def __sklearn_clone__(self) -> Self:
        clone = BaseEstimator.__sklearn_clone__(copy.copy(self))
        clone.client = self.client
        return clone
