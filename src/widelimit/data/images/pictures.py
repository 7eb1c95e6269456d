"""Pictures of any sizes that are decoded one at a time, so that a set need never be in memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, ClassVar, Self, TypeAlias

import numpy as np
from PIL import Image

from widelimit._util.checks import Array
from widelimit.data.images.decoding import decoded, pixels_of, size_of
from widelimit.data.images.shaping import common_size, stacked
from widelimit.data.request import Inputs, Request

Named: TypeAlias = tuple[Path | IO[bytes] | Image.Image | Array, str]  # a picture, and its name in a message


@dataclass(frozen=True, eq=False)
class Pictures:
    """It has as much of an array's interface as choosing samples needs."""

    sources: Callable[[], Iterable[Named]]  # one pass over all of them, with nothing decoded
    rows: Array  # those that it stands for, in rising order
    sample_shape: ClassVar = (None, None, 3)
    ndim: ClassVar = 4

    @classmethod
    def of(cls, items: Sequence[Any] | Array) -> Self:
        """From files' paths, Pillow's images or arrays."""

        def named() -> Iterator[Named]:
            for at, item in enumerate(items):
                yield item, str(item) if isinstance(item, Path) else f"Image {at} (counting from 0)"

        return cls(named, np.arange(len(items)))

    @property
    def shape(self) -> tuple[int | None, ...]:
        return len(self), *self.sample_shape

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Array) -> Self:
        """`rows` must rise."""
        return replace(self, rows=self.rows[rows])

    def _chosen(self) -> Iterator[Named]:
        wanted = set(self.rows.tolist())
        return (one for at, one in zip(range(self.rows[-1] + 1), self.sources(), strict=False) if at in wanted)

    def pixels(self, enough: int | None = None) -> Iterator[tuple[Array, str]]:
        """Each picture and its name. A large one may come smaller, with at least `enough` pixels on a side."""
        for source, name in self._chosen():
            if isinstance(source, np.ndarray | Image.Image):
                yield source if isinstance(source, np.ndarray) else pixels_of(source), name
            else:
                yield decoded(source, name, enough), name

    def as_requested(self, request: Request) -> Inputs:
        """Of encoded pictures. Their headers are read either way, so that a stray file is found before any work."""
        sizes = [size_of(*named) for named in self._chosen()]  # type: ignore[arg-type]
        if request.lazily:
            return self
        size = common_size(sizes, request.size, request.shrink)
        return stacked((image for image, _ in self.pixels()), len(self), size)
