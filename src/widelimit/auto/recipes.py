"""Which kernel and preprocessing suit the data, given what the user has settled."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from widelimit._util.arguments import argument
from widelimit._util.checks import Array, has_edges, of_one_shape, whole_number
from widelimit._util.errors import WidelimitError
from widelimit._util.extras import how_to_install, is_installed
from widelimit._util.memory import format_bytes
from widelimit._util.ragged import first_shape
from widelimit.auto.backbones import Backbone, head
from widelimit.auto.patch_recipe import patch_kernel
from widelimit.data.preprocessing import ZCA, Standardize
from widelimit.features.random_features import RandomFeatures
from widelimit.features.small_networks import SmallNetworks
from widelimit.kernels.base import BaseKernel, KernelLike
from widelimit.kernels.neural import Kernel
from widelimit.kernels.users import as_kernel
from widelimit.matrices.fitting import learning_bytes
from widelimit.matrices.samples import Step
from widelimit.networks.activations import Relu
from widelimit.networks.containers import Serial, leaves
from widelimit.networks.layers import Embedding, Layer, check_layer
from widelimit.networks.lowering import lower
from widelimit.networks.pools import Flatten
from widelimit.networks.presets import convnet, gnn, mlp, myrtle, pyramid, transformer, wide_resnet

MYRTLES = {"myrtle5": 5, "myrtle7": 7, "myrtle10": 10}
PYRAMIDS = {"pyramid5": 5, "pyramid7": 7, "pyramid10": 10}
_FIXED = (*MYRTLES, *PYRAMIDS, "mlp")
_OF_ANY_DEPTH = re.compile(r"(convnet|wide_resnet|transformer|gnn)([1-9]\d{0,2})?")
_USUAL_DEPTHS = {"convnet": 3, "wide_resnet": 16, "transformer": 2, "gnn": 3, "mlp": 3}
PRESET_NAMES = f"{', '.join(_FIXED)}, a name with any depth such as wide_resnet16, transformer2 or gnn3,"
_FOR_IMAGES = ("myrtle", "pyramid", "convnet", "wide_resnet")
_FOR_GRAPHS = "gnn3"
_VOCABULARY = 1 << 24  # it changes no kernel, so a new sample may have tokens that no training sample had
_PYRAMID_ZCA_EPS = 1e-4  # the published recipe's
STEPS: dict[str, Callable[[], Step | None]] = {"zca": ZCA, "standard": Standardize, "none": lambda: None}
SMALLEST_IMAGE = 4  # pixels on a side, for a Myrtle network's two pools

_MOST_PIXEL_PAIRS = 1e12  # of an exact Myrtle5 kernel: about ten minutes on two cores
MOST_EXACT_SAMPLES = 60_000
_SMALLEST_FOR_PATCHES, _FEWEST_FOR_PATCHES = 12, 30  # pixels on a side, and images: from there on they score better
_MOST_PATCH_CHANNELS = 4
_AUTOMATIC_FEATURES = 4096  # few enough for a direct primal solve
_MYRTLE_COPY_WIDTH = 32


class Choice(NamedTuple):
    kernel: BaseKernel
    name: str
    preprocessing: str  # "zca", "standard" or "none"
    reason: str = ""  # for a choice that the user would not expect


def is_preset(name: object) -> bool:
    return isinstance(name, str) and (name in _FIXED or bool(_OF_ANY_DEPTH.fullmatch(name)))


def _family(name: object) -> str | None:
    return name.rstrip("0123456789") if isinstance(name, str) else None


def _preset(name: str, activation: Layer, axes: int, *, small: bool) -> Layer:
    """For samples with so many axes. A `small` one is for features."""
    family = _family(name) or ""
    depth = int(name.removeprefix(family) or _USUAL_DEPTHS[family])
    match family:
        case "myrtle":
            return myrtle(depth, activation=activation, width=_MYRTLE_COPY_WIDTH if small else 64)
        case "pyramid":
            return pyramid(depth, activation=activation)
        case "convnet":
            return convnet(depth, activation=activation, width=_MYRTLE_COPY_WIDTH if small else 128)
        case "wide_resnet":
            return wide_resnet(depth, activation=activation)
        case "transformer":
            return transformer(depth, vocabulary=_VOCABULARY if axes == 1 else None, activation=activation)
        case "gnn":
            return gnn(depth, activation=activation)
    return Serial(*[Flatten()] * (axes > 1), *mlp(depth, activation=activation).layers)


def on_engine(kernel: KernelLike | str, engine: str) -> KernelLike | str:
    def placed(leaf: BaseKernel) -> BaseKernel:
        return replace(leaf, engine=engine) if isinstance(leaf, Kernel) else leaf

    return kernel if isinstance(kernel, str) else as_kernel(kernel)._with_leaves(placed)._given


@dataclass(frozen=True)
class KernelRecipe:
    """None leaves a setting to us."""

    net: str | Layer | None = None
    activation: Layer | None = None
    kind: str | None = None
    features: int | None = None
    width: int | None = None
    patches: bool = False
    backbone: Backbone | None = None
    engine: str = "auto"
    seed: int = 0

    def __post_init__(self) -> None:
        if is_preset(self.net):
            _preset(str(self.net), Relu(), 1, small=False)  # refuses a depth that there is none of
        elif self.net is not None and not isinstance(self.net, Layer):
            raise WidelimitError(f"net must be one of {PRESET_NAMES} or a network, not {self.net!r}.")
        if self.activation is not None:
            check_layer("activation", self.activation)
        Kernel(Serial(), kind=self.kind or "ntk", engine=self.engine)
        for name in (name for name in ("features", "width") if getattr(self, name) is not None):
            whole_number(name, getattr(self, name))
        patches, net, kind = argument("patches", True), argument("net"), argument("kind")
        features, width = argument("features"), argument("width")
        if isinstance(self.net, Layer) and self.activation:
            raise WidelimitError(
                f"{argument('activation')} applies to the presets only. Set the activations in your network."
            )
        others = {net: self.net, features: self.features, width: self.width, patches: self.patches}
        if self.backbone is not None and (other := next(filter(others.get, others), None)):
            raise WidelimitError(f"{argument('backbone')} is a network, so it takes no {other}. Leave one out.")
        if self.patches and self.net is not None:
            raise WidelimitError(f"{patches} learns its own filters, so it takes no {net}. Leave one out.")
        if self.features and self.kind == "ntk" and not self.patches:
            raise WidelimitError(f"{features} stands in for the NNGP, not the NTK. Leave out {kind} or {features}.")
        if self.patches and (self.width or 0) % 2:
            raise WidelimitError(f"The filters of {patches} come in mirror pairs, so {width} must be even.")
        if self.width and self.net in PYRAMIDS:
            raise WidelimitError(f"A pyramid's widths are fixed. Leave out {width}.")
        if self.width and not (self.features or self.patches):
            raise WidelimitError(f"An exact kernel's width is infinite. {width} needs {features} or {patches}.")

    @property
    def is_open(self) -> bool:
        return self == KernelRecipe(engine=self.engine, seed=self.seed)

    @property
    def convolves(self) -> bool:
        """Whether images get one of our convolutional models, which take any size at a cost."""
        return self.net is None or _family(self.net) in _FOR_IMAGES

    @property
    def embeds(self) -> bool:
        """Whether rows of numbers are tokens."""
        if isinstance(self.net, Layer):
            return any(isinstance(layer, Embedding) for layer in leaves(self.net))
        return _family(self.net) == "transformer"

    @property
    def keeps_sizes(self) -> bool:
        """Whether it may be meant for sequences of unequal length."""
        return isinstance(self.net, Layer) or _family(self.net) in ("transformer", "gnn")

    def for_graphs(self) -> "KernelRecipe":
        return self if self.net is not None or self.patches else replace(self, net=_FOR_GRAPHS)

    def step(self, name: str) -> Step | None:
        if name == "zca" and self.net in PYRAMIDS:
            return ZCA(eps=_PYRAMID_ZCA_EPS)
        return STEPS[name]()

    def choose(self, x: Array, count: int, pairs: int, memory: int | None) -> Choice:
        """For `count` of these samples, of which two stand for so many `pairs`. It refuses what does not suit them.

        Where an exact kernel is affordable, patches take its place only if they can learn within some `memory`.
        """
        if self.backbone is not None:
            return Choice(*head(count <= MOST_EXACT_SAMPLES, self.activation, self.kind, self.engine), "none")
        if self.features:
            of_one_shape("X", x, argument("features"))
        if _family(self.net) == "gnn" and not has_edges(x):
            raise WidelimitError(
                f"{argument('net', self.net)} needs edges, and these samples have none. Pass a list of Graph(nodes, "
                "edges), a .npz file with x, lengths and edges, or Parquet with node_feat and edge_index."
            )
        choice = self._choice(first_shape(x), count, pairs)
        if memory and self.is_open and choice.preprocessing == "zca" and not choice.reason:
            choice = self._or_patches(choice, x[:count], memory)
        choice.kernel._check_samples("X", x)
        return choice

    def _choice(self, shape: tuple[int, ...], count: int, pairs: int) -> Choice:
        images = len(shape) == 3 and min(shape[:2]) >= SMALLEST_IMAGE
        if self.patches:
            return self._patch_model(shape, count)
        pixel_pairs = count**2 / 2 * pairs * math.prod(shape[:2]) ** 2
        if not self.is_open or (count <= MOST_EXACT_SAMPLES and not (images and pixel_pairs > _MOST_PIXEL_PAIRS)):
            return self._network_model(shape, images, self.features)
        if images and min(shape[:2]) > SMALLEST_IMAGE:
            choice = self._patch_model(shape, count)
        else:
            choice = self._network_model(shape, images, _AUTOMATIC_FEATURES)
        return choice._replace(
            reason=f"The exact kernel of {count:,} such samples is too slow, so features stand in. {argument('net')} "
            f"asks for an exact kernel, and {argument('limit')} for fewer samples."
        )

    def _or_patches(self, exact: Choice, x: Array, memory: int) -> Choice:
        count, height, width, channels = x.shape
        if min(height, width) < _SMALLEST_FOR_PATCHES or channels > _MOST_PATCH_CHANNELS or count < _FEWEST_FOR_PATCHES:
            return exact
        if not is_installed("torch"):
            return exact._replace(reason=f"With PyTorch, patch features would do better. {how_to_install('torch')}")
        patches = self._patch_model(x.shape[1:], count)
        if (needed := learning_bytes(patches.kernel, x)) > memory:
            return exact._replace(reason=f"With {format_bytes(needed)} of memory, patch features would do better.")
        return patches

    def _patch_model(self, shape: tuple[int, ...], count: int) -> Choice:
        kernel = patch_kernel(
            shape,
            count,
            width=self.width,
            features=self.features,
            activation=self.activation,
            kind=self.kind,
            seed=self.seed,
        )
        return Choice(kernel, "patch features under an exact layer", "none")

    def _network_model(self, shape: tuple[int, ...], images: bool, features: int | None) -> Choice:
        if isinstance(self.net, Layer):
            name, net = "your network", self.net
        else:
            name = self.net or ("myrtle5" if images else "mlp")
            net = _preset(name, self.activation or Relu(), len(shape), small=bool(features))
        step = "zca" if _family(name) in _FOR_IMAGES else "standard"
        if features and name in PYRAMIDS:
            lower(net, shape)
            return Choice(
                SmallNetworks(net, features, seed=self.seed), f"{features:,} features of {name} networks", step
            )
        if features:
            net = Serial(net).with_width(self.width).layers[0] if self.width else net
            estimate = RandomFeatures(net, features, seed=self.seed)
            estimate._ensemble(shape)
            return Choice(estimate, f"{features:,} random features of {name}", step)
        kernel = Kernel(net, kind=self.kind or ("nngp" if _family(name) in _FOR_IMAGES else "ntk"), engine=self.engine)
        return Choice(kernel, f"{name} {kernel.kind}, exact", step)
