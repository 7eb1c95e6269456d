"""Features whose filters are patches of the training images."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import ClassVar, Self

import numpy as np

from widelimit._util.checks import Array, check_flag, whole_number
from widelimit._util.errors import WidelimitError
from widelimit._util.hashing import data_hash, json_hash
from widelimit._util.lazy import lazy_property
from widelimit.features.base import FeatureKernel
from widelimit.features.patch_settings import LayerSettings, stacks
from widelimit.kernels.base import LearningKernel
from widelimit.kernels.feature_form import FeatureForm

_EXAMPLES = 2000
_EXAMPLE_PIXELS = 2000 * 32 * 32
_LATER_SIZE = 2


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class PatchFeatures(FeatureKernel, LearningKernel):
    """Layers of filters that are whitened, clustered patches of the data. They need no labels and no backpropagation.

    It takes images of shape (n, height, width, channels). `fit` returns a new kernel, and the estimators call it. It
    does best under an exact layer: `Composed(PatchFeatures(), Serial(LayerNorm(), NormalizedRff()))`.

    Args:
        filters: An even count for each layer, or one count for a single layer.
        size: The first layer's patch size, or one for each layer.
        n_features: The most columns, to which all layers' pooled responses are compressed.
        seed: Of the images and the patches that it learns from.
        branches: Run six such stacks, which see colour and contrast in different ways, and learn to discount jitter.
        rounded: Give each column 255 levels, so that a model file keeps a value in one byte.

    Examples:
        >>> import numpy as np, widelimit as wl
        >>> images = np.random.default_rng(0).random((20, 8, 8, 3))
        >>> wl.PatchFeatures(filters=32, n_features=50).fit(images).transform(images).shape
        (20, 50)
    """

    filters: int | Sequence[int] = (2048, 2048)
    size: int | Sequence[int] = 5
    n_features: int = 8192
    seed: int = 0
    branches: bool = False
    rounded: bool = False
    _learned: tuple[tuple[str, Array], ...] = field(default=(), init=False, repr=False)
    _added: ClassVar = {"branches": False, "rounded": False}

    def __post_init__(self) -> None:
        for name, minimum in (("filters", 2), ("size", 1), ("n_features", 1), ("seed", 0)):
            value = getattr(self, name)
            several = name in ("filters", "size") and isinstance(value, tuple | list) and value
            checked = tuple(whole_number(name, one, minimum=minimum) for one in (value if several else [value]))
            object.__setattr__(self, name, checked if several else checked[0])
        for name in self._added:
            check_flag(name, getattr(self, name))
        if len(self._sizes) != len(self._filters):
            raise WidelimitError(f"size must be one number, or one for each of the {len(self._filters)} layers.")
        if any(count % 2 for count in self._filters):
            raise WidelimitError(f"Filters come in mirror pairs, so their counts must be even, not {self.filters}.")

    def __repr__(self) -> str:
        """Stores know a kernel by this, so a later setting shows only if it is used."""
        shown = {one.name: getattr(self, one.name) for one in fields(self) if one.repr}
        settings = (f"{name}={value!r}" for name, value in shown.items() if value or name not in self._added)
        return f"{type(self).__qualname__}({', '.join(settings)})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PatchFeatures) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    @lazy_property
    def fingerprint(self) -> str:
        """Identifies the settings and the learned filters."""
        return json_hash(
            [repr(self), {name: data_hash(value.reshape(1, -1)) for name, value in self._learned if value.size}]
        )

    @property
    def _filters(self) -> Sequence[int]:
        return (self.filters,) if isinstance(self.filters, int) else self.filters

    @property
    def _sizes(self) -> Sequence[int]:
        return (self.size, *[_LATER_SIZE] * (len(self._filters) - 1)) if isinstance(self.size, int) else self.size

    @property
    def _stacks(self) -> list[list[LayerSettings]]:
        return stacks(self._filters, self._sizes, self.n_features, self.branches)

    def _examples(self, x: Array) -> Array:
        count = min(_EXAMPLES, max(200, _EXAMPLE_PIXELS * x.shape[-1] // x[0].size))
        return np.sort(np.random.default_rng(self.seed).permutation(len(x))[:count])

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        if len(shape) != 3 or min(shape[:2]) < self._sizes[0]:
            raise WidelimitError(
                f"PatchFeatures needs images (n, height, width, channels) of at least {self._sizes[0]} pixels a side, "
                f"but these samples have shape {shape}. Grey images need a channel axis: x[..., None]."
            )

    def _learning_bytes(self, x: Array) -> int:
        from widelimit.features.patch_learning import learning_bytes

        self._check_shape(x.shape[1:])
        return learning_bytes((len(self._examples(x)), *x.shape[1:]), self._stacks)

    def _learn(self, images: Array, memory: int) -> dict[str, Array]:
        from widelimit.features.patch_learning import learn

        self._check_shape(images.shape[1:])
        return learn(images, self._stacks, self.n_features, self.rounded, self.seed, memory)

    def _with(self, arrays: dict[str, Array]) -> Self:
        fitted = copy.copy(self)
        vars(fitted).pop("fingerprint", None)
        object.__setattr__(fitted, "_learned", tuple(sorted(arrays.items())))
        return fitted

    @property
    def _arrays(self) -> dict[str, Array]:
        if not self._learned:
            raise WidelimitError("PatchFeatures has no filters yet. Use the kernel that its fit(images) returns.")
        return dict(self._learned)

    @property
    def _feature_form(self) -> FeatureForm:
        odd_from = int(self._arrays["odd_from"][0]) if self._learned else None
        return super()._feature_form._replace(odd_from=odd_from)

    @property
    def _saved_bytes(self) -> int:
        return 1 if self.rounded else 4

    def _ignores_mirroring(self, input_shape: tuple[int, ...]) -> bool:
        return True

    def _column_blocks(self, input_shape: tuple[int, ...]) -> list[slice]:
        if input_shape != (shape := tuple(self._arrays["shape"].tolist())):
            raise WidelimitError(f"These filters are for images of shape {shape}, not {input_shape}. Resize them.")
        return [slice(0, len(self._arrays["columns"]))]

    def _columns(self, x: Array, block: slice, memory: int) -> Array:
        from widelimit.features.patch_layers import patch_features

        return patch_features(self.fingerprint, self._arrays, len(self._filters), x, memory)
