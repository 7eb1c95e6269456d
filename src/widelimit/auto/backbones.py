"""An automatic model on a pretrained backbone. Pictures become features first, so only those are ever held."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeAlias, cast

import numpy as np
import pandas as pd
import xxhash
from PIL import Image

from widelimit._util.arguments import argument
from widelimit._util.checks import Array, file_path
from widelimit._util.errors import WidelimitError
from widelimit._util.memory import Memory, budget, require
from widelimit._util.progress import Progress, tracked
from widelimit._util.ragged import Ragged, objects
from widelimit._util.rows import real_numbers
from widelimit.data.images.pictures import Pictures
from widelimit.data.images.shaping import resized
from widelimit.features.pretrained import Pretrained, colour_bytes, refuse_lone_image
from widelimit.kernels.augmentation import Augmentation
from widelimit.kernels.base import BaseKernel
from widelimit.kernels.classic import Linear
from widelimit.kernels.neural import Kernel
from widelimit.matrices.samples import Samples
from widelimit.matrices.store import FeatureFolder, store_root
from widelimit.networks.activations import NormalizedRff
from widelimit.networks.containers import Serial
from widelimit.networks.layers import Dense, Layer, LayerNorm

Backbone: TypeAlias = str | os.PathLike[str] | Pretrained

_PATHS = str | os.PathLike
_MARGIN = 3  # times the model's side. Finer detail makes no visible difference to its own resizing.
_BATCH_BYTES, _LARGEST_BATCH = 16_000_000, 64
_THUMBNAIL_BYTES, _LARGEST_THUMBNAIL, _SMALLEST_THUMBNAIL = 8_000_000, 96, 16


def head(affordable: bool, activation: Layer | None, kind: str | None, engine: str) -> tuple[BaseKernel, str]:
    """The kernel on the features, and its name. A linear one needs no matrix of the samples."""
    if not (affordable or activation or kind):
        return Linear(), "a linear layer"
    net = Serial(Dense(512), LayerNorm(), activation or NormalizedRff(), Dense(1))
    return Kernel(net, kind=kind or "nngp", engine=engine), "an exact layer"


def as_pictures(X: Any) -> Any:
    """From an array of images, or a collection of arrays, Pillow's images or files' paths."""
    if isinstance(X, Pictures):
        return X
    X = X.iloc[:, 0] if isinstance(X, pd.DataFrame) and X.shape[1] == 1 else X
    if getattr(X, "ndim", 0) in (3, 4) and len(X):
        refuse_lone_image("X", X)
        return Pictures.of(real_numbers("X", X))
    listed = isinstance(X, list | tuple) or getattr(X, "ndim", None) == 1
    if not (listed and len(X) and all(isinstance(one, _PATHS | Image.Image) or np.ndim(one) > 1 for one in X)):
        raise WidelimitError(
            f"{argument('backbone')} needs images: an array (n, height, width, channels), or a list of arrays, of "
            "Pillow's images or of files."
        )
    return Pictures.of(list(map(_picture, X)))


def _picture(item: Any) -> Path | Image.Image | Array:
    if isinstance(item, _PATHS):
        return file_path("An image", item)
    return item if isinstance(item, Image.Image) else real_numbers("An image", item)


def reduced(pictures: Pictures, side: int) -> Iterator[Array]:
    """As colour bytes. Each is shrunk by the largest whole factor that leaves it so many pixels on a side."""
    for pixels, name in pictures.pixels(side):
        factor = min((image := colour_bytes(name, pixels)).shape[:2]) // side
        yield np.asarray(Image.fromarray(image).reduce(factor)) if factor > 1 else image


def _thumbnail_side(count: int) -> int:
    side = min(_LARGEST_THUMBNAIL, math.isqrt(_THUMBNAIL_BYTES // (3 * count)))
    return side * (side >= _SMALLEST_THUMBNAIL)


def most_thumbnail_bytes(count: int) -> int:
    return 3 * count * _thumbnail_side(count) ** 2


def _batches(images: Iterable[Array]) -> Iterator[list[Array]]:
    batch: list[Array] = []
    for image in images:
        batch.append(image)
        if len(batch) == _LARGEST_BATCH or sum(one.nbytes for one in batch) >= _BATCH_BYTES:
            yield batch
            batch = []
    yield from [batch] if batch else []


@dataclass(frozen=True)
class Embedder:
    """A picture's features are the mean of its own, its copies' and their mirrors'."""

    backbone: Pretrained
    augmentation: Augmentation

    @classmethod
    def asked(cls, backbone: Backbone, augmentation: Augmentation) -> Self:
        views = augmentation if augmentation.mode == "none" else replace(augmentation, mode="averaged")
        return cls(backbone if isinstance(backbone, Pretrained) else Pretrained(cast(str, backbone)), views)

    @property
    def width(self) -> int:
        return self.backbone._network.width

    @property
    def working_bytes(self) -> int:
        return self.backbone._network.bytes + _BATCH_BYTES * (10 if self.augmentation.copies else 2)

    def stand_ins(self, count: int) -> Array:
        """For a forecast."""
        return np.random.default_rng(0).standard_normal((count, self.width), np.float32)

    def embedded(
        self,
        pictures: Any,
        store: str | os.PathLike[str] | None,
        memory: Memory,
        progress: Progress,
        *,
        for_reports: bool = False,
    ) -> tuple[Array, Array | None]:
        """The features and, `for_reports`, small squares of the pictures, unless those are too many."""
        count, allowed, root = len(pictures), budget(memory), None if store is None else store_root(store)
        require(4 * count * self.width, allowed, f"The features of {count:,} pictures", "Allow more memory.")
        features, side = np.empty((count, self.width), np.float32), _thumbnail_side(count) * for_reports
        thumbnails, done, firsts = [], 0, dict[bytes, int]()
        with tracked(progress, count, "Features") as advance:
            for batch in _batches(reduced(pictures, _MARGIN * self.backbone._network.side)):
                features[done : done + len(batch)] = self._features(batch, root, allowed)
                for row, image in enumerate(batch, done):
                    # The last bits depend on the batch, and only equal samples are held out together.
                    key = xxhash.xxh3_128_digest(image.data) + repr(image.shape).encode()
                    features[row] = features[firsts.setdefault(key, row)]
                    side = side if row else min(side, max(image.shape[:2]))
                    thumbnails += [resized(image, (side, side))] if side else []
                done += len(batch)
                advance(len(batch))
        return features, np.stack(thumbnails) if thumbnails else None

    def _features(self, batch: list[Array], root: Path | None, memory: int) -> Array:
        form, images = self.augmentation.averaged(self.backbone)._feature_form, cast(Array, Ragged(objects(batch)))
        assert form

        def compute(rows: slice, columns: slice) -> Array:
            return form.map._columns(images[rows], columns, memory)

        whole = slice(0, len(batch)), slice(0, self.width)
        if root is None:
            return compute(*whole)
        return FeatureFolder(root, form.map.fingerprint, Samples(images), [whole[1]]).piece(*whole, compute)
