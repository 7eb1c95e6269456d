"""What the kernels of a network share, whether they are exact or made of features."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Self

from widelimit.kernels.algebra import PublicKernel
from widelimit.networks.layers import Layer
from widelimit.networks.settings import settings_of, with_settings


class NetworkKernel(PublicKernel):
    """A frozen dataclass with the field `net`."""

    net: Layer

    @property
    def settings(self) -> dict[str, float]:
        """The network's continuous settings by their paths: `layers.0.w_std` is `net.layers[0].w_std`."""
        return settings_of(self.net)

    def _changed(self, values: Mapping[str, float]) -> Self:
        return replace(self, net=with_settings(self.net, values))  # type: ignore[type-var]
