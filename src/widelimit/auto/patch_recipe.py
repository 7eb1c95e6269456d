"""The kernel that `patches=True` stands for."""

from typing import Any

from widelimit.features.patch_features import PatchFeatures
from widelimit.kernels.composed import Composed
from widelimit.networks.activations import NormalizedRff
from widelimit.networks.containers import Serial
from widelimit.networks.layers import Dense, Layer, LayerNorm


def patch_kernel(
    shape: tuple[int, ...],
    *,
    width: int | None,
    features: int | None,
    activation: Layer | None,
    kind: str | None,
    seed: int,
) -> Composed:
    """For images of this shape. None leaves a setting to us."""
    settings: dict[str, Any] = {"filters": width and (width, width), "n_features": features}
    patches = PatchFeatures(seed=seed, **{name: value for name, value in settings.items() if value})
    patches._check_shape(shape)
    activation = activation or NormalizedRff()
    head = Serial(LayerNorm(), *([Dense(512), activation, Dense(1)] if kind == "ntk" else [activation]))
    return Composed(patches, head, kind=kind or "nngp")
