"""The kernel that `patches=True` stands for."""

from widelimit.features.patch_features import PatchFeatures
from widelimit.kernels.composed import Composed
from widelimit.networks.activations import NormalizedRff
from widelimit.networks.containers import Serial
from widelimit.networks.layers import Dense, Layer, LayerNorm

_IMAGES_FOR_WIDTH = {512: 0, 1024: 2000, 2048: 10_000}  # so that learning the filters is not most of a small fit
_WIDEST_FIRST_LAYER = 512
_FEATURES = 5632  # with 50,000 small colour images, the model file stays under 500 MB


def patch_kernel(
    shape: tuple[int, ...],
    count: int,
    *,
    width: int | None,
    features: int | None,
    activation: Layer | None,
    kind: str | None,
    seed: int,
) -> Composed:
    """For `count` images of this shape. None leaves a setting to us."""
    width = width or max(wide for wide, fewest in _IMAGES_FOR_WIDTH.items() if count >= fewest)
    filters = min(width, _WIDEST_FIRST_LAYER), width, width
    patches = PatchFeatures(filters=filters, n_features=features or _FEATURES, seed=seed, branches=True, rounded=True)
    patches._check_shape(shape)
    activation = activation or NormalizedRff()
    head = Serial(LayerNorm(), *([Dense(512), activation, Dense(1)] if kind == "ntk" else [activation]))
    return Composed(patches, head, kind=kind or "nngp")
