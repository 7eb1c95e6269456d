"""Attributes that are computed on first use."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from typing import Any, TypeVar

Value = TypeVar("Value")


class lazy_property(cached_property[Value]):
    """For a value that may wait for a cluster.

    Python 3.11's `cached_property` holds one lock for all instances of a class. Fits that run as tasks would block on
    it, in the very threads that its holder waits for.
    """

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        super().__init__(compute)
        self.lock = nullcontext()
