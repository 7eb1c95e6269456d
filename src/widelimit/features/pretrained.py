"""The features of a frozen, pretrained image model."""

import os
from dataclasses import KW_ONLY, asdict, dataclass
from typing import TYPE_CHECKING

import numpy as np

from widelimit._util.checks import Array, file_path, has_edges
from widelimit._util.errors import WidelimitError
from widelimit._util.extras import require_extra
from widelimit._util.lazy import lazy_property
from widelimit._util.rows import SparseRows, plain
from widelimit.features.base import FeatureKernel
from widelimit.features.pretrained_files import content_hash, is_hub_name, located
from widelimit.kernels.base import digest

if TYPE_CHECKING:
    from widelimit.features.pretrained_network import Network

_LONGEST = 100  # times its other side, since a model's resizing keeps the proportions
_IMAGES_AT_ONCE = 64
_OVERSHOOT = 0.25  # of the range of floats, as a bicubic resizing leaves it


@dataclass(frozen=True)
class Pretrained(FeatureKernel):
    """The pooled output of a frozen image model. It needs the extra `pretrained`.

    Images of any sizes get the model's own resizing and normalization. Give their pixels as they are: from 0 to 255,
    or as floats from 0 to 1, in the shape (height, width, channels). Making the kernel downloads the model if need be,
    and records its `revision` and `sha256`.

    Args:
        name: The model's name on the Hugging Face hub, such as "facebook/dinov2-small", or its folder.
        revision: A branch, a tag or a commit on the hub.
        sha256: The hash of the model's files. If it is given, the download waits for the first use, and any other
            files are refused.

    Examples:
        A tiny random model in a folder stands in for one from the hub.

        >>> import tempfile, numpy as np, transformers, widelimit as wl
        >>> config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[12], depths=[1])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     transformers.ResNetModel(config).save_pretrained(folder)
        ...     _ = transformers.ViTImageProcessor(size=16).save_pretrained(folder)
        ...     wl.Pretrained(folder).transform([np.ones((20, 30, 3)), np.zeros((40, 40, 3))]).shape
        (2, 12)
    """

    name: str
    _: KW_ONLY
    revision: str | None = None
    sha256: str | None = None
    _takes_unequal_sizes = True

    def __post_init__(self) -> None:
        if not isinstance(self.name, str | os.PathLike) or self.name == "":
            raise WidelimitError(f"A pretrained model is a name on the hub or a folder, not {self.name!r:.80}.")
        if not all(isinstance(value, str | None) for value in (self.revision, self.sha256)):
            raise WidelimitError("The revision and sha256 of a pretrained model must be text or None.")
        path = file_path("name", self.name)
        on_hub = isinstance(self.name, str) and is_hub_name(self.name) and (self.revision or not os.path.exists(path))
        if self.revision and not on_hub:
            raise WidelimitError(f"{path} is a folder, which has no revisions. Leave out revision=.")
        vars(self)["name"] = self.name if on_hub else os.path.abspath(path)
        if self.sha256 is None:
            _require_extra()
            folder = located(self.name, self.revision)
            vars(self).update(revision=folder.name if on_hub else None, sha256=content_hash(folder))

    def __getstate__(self) -> dict[str, object]:
        return asdict(self)

    @property
    def fingerprint(self) -> str:
        """Identifies the model's files, wherever they are."""
        return digest(f"pretrained {self.sha256}")

    @lazy_property
    def _network(self) -> "Network":
        _require_extra()
        if (found := content_hash(folder := located(self.name, self.revision))) != self.sha256:
            raise WidelimitError(
                f"{self.name} has other weights or settings than this model was made with: their hash is "
                f"{found:.12}, not {self.sha256:.12}. Use the original files, or fit again."
            )
        from widelimit.features.pretrained_network import loaded

        return loaded(self.name, folder, found)

    def _check_samples(self, name: str, x: Array) -> None:
        refuse_lone_image(name, x)
        if x.ndim not in (3, 4) or isinstance(x, SparseRows) or has_edges(x):
            raise WidelimitError(
                f"A pretrained model needs images (n, height, width, channels), but {name} has shape {x.shape}."
            )
        for at, image in enumerate(plain(x)):
            _check_image(f"Image {at} of {name} (counting from 0)", image)

    def _column_blocks(self, input_shape: tuple[int, ...]) -> list[slice]:
        return [slice(0, self._network.width)]

    def _columns(self, x: Array, block: slice, memory: int) -> Array:
        images = plain(x)
        batches = (images[at : at + _IMAGES_AT_ONCE] for at in range(0, len(x), _IMAGES_AT_ONCE))
        result = np.concatenate([self._network([_as_colour_bytes(one) for one in batch]) for batch in batches])
        if not np.isfinite(result).all():
            raise WidelimitError(f"The features of {self.name} are not finite. Its weights are probably damaged.")
        return result


def _require_extra() -> None:
    for package in ("transformers", "torch"):
        require_extra("pretrained", package)


def refuse_lone_image(name: str, x: Array) -> None:
    """Its rows would pass for grey images."""
    if x.ndim == 3 and x.shape[2] in (1, 2, 3, 4):
        raise WidelimitError(f"{name} has shape {x.shape}, which is that of one image. Put it in a list: [image].")


def _check_image(name: str, image: Array) -> None:
    if image.dtype.kind not in "biuf" or not image.size or image.ndim < 2 or image.shape[2:] not in ((), (1,), (3,)):
        raise WidelimitError(
            f"{name} is {image.dtype} of shape {image.shape}, but a pretrained model needs numbers of shape (height, "
            "width, channels), with 1 or 3 channels."
        )
    if max(image.shape[:2]) > _LONGEST * min(image.shape[:2]):
        raise WidelimitError(f"{name} is over {_LONGEST} times as long as it is wide. Cut it, or remove it.")
    if image.dtype != np.uint8 and not -image.min().astype(float) / _OVERSHOOT <= max(image.max(), 1) < 255 * (
        1 + _OVERSHOOT
    ):
        raise WidelimitError(
            f"{name} has values from {image.min():.3g} to {image.max():.3g}. A pretrained model normalizes pixels "
            "itself, so give them from 0 to 255, or from 0 to 1."
        )


def _as_colour_bytes(image: Array) -> Array:
    if image.dtype != np.uint8:
        fractions = image.dtype.kind in "bf" and image.max() < 2
        image = np.rint(image * np.float32(255 if fractions else 1)).clip(0, 255).astype(np.uint8)
    return np.ascontiguousarray(np.broadcast_to(np.atleast_3d(image), (*image.shape[:2], 3)))


def colour_bytes(name: str, image: Array) -> Array:
    """One image, checked, as a model's own resizing takes it."""
    _check_image(name, image)
    return _as_colour_bytes(image)
