"""One operation as it is read, and the record of a whole reading: the weights that were used, and the changes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, Self, TypeAlias

import torch
from torch import Tensor, nn

from widelimit.empirical.reading.flows import Flow
from widelimit.networks.convolutions import Conv
from widelimit.networks.layers import Dense, Weighted

Reader: TypeAlias = Callable[..., object]  # it takes a Call, and then the operation's arguments in ATen's order


class Spread(NamedTuple):
    """Of a tensor that is `factor` times parameters whose root mean square is `size`."""

    size: float
    factor: float = 1.0


class UnreadableError(Exception):
    def __init__(self, place: str, problem: str) -> None:
        super().__init__(f"{place[0].upper()}{place[1:]} {problem}")


@dataclass
class Record:
    parameters: list[Tensor]  # those that are trained
    replace: bool
    changes: dict[str, list[str]] = field(default_factory=dict)  # the places of each
    uses: dict[int, Tensor] = field(default_factory=dict)  # by a parameter's number, its entries that were used
    contents: set[tuple[float, float]] = field(default_factory=set)
    rows: int = 0
    # Each value is mended once, or its later uses would cross and unfold.
    gaussian_sums: dict[Flow, Flow] = field(default_factory=dict)
    gaussian_copies: dict[Flow, Flow] = field(default_factory=dict)

    @classmethod
    def of(cls, module: nn.Module, replace: bool) -> Self:
        return cls([parameter for parameter in module.parameters() if parameter.requires_grad], replace)

    def change(self, place: str, problem: str, relative: str) -> None:
        if not self.replace:
            raise UnreadableError(place, f"{problem}. With replace=True, {relative}.")
        places = self.changes.setdefault(f"{problem}, so {relative}", [])
        places += [place] * (place not in places)


@dataclass(frozen=True)
class Call:
    name: str
    place: str
    on_places: Callable[[Tensor], Any]  # runs it on those of its input
    result: Any  # a tensor with no values, or several
    record: Record

    def refuse(self, problem: str) -> NoReturn:
        raise UnreadableError(self.place, problem)

    def change(self, problem: str, relative: str) -> None:
        """The caller goes on with the nearest relative."""
        self.record.change(self.place, problem, relative)

    def weighed(self, flow: Flow, layer: Weighted) -> Flow:
        self.record.rows += layer.width
        return flow.weighed(layer, range(self.record.rows - layer.width, self.record.rows))

    def refreshed(self, flow: Flow) -> Flow:
        """Through new weights at each position. They keep the covariance, and make it Gaussian and independent."""
        width = flow.signal.channels
        return self.weighed(flow, Conv(width, 1) if flow.signal.spatial[1:] else Dense(width))

    def spread(self, tensor: Tensor, noun: str) -> Spread:
        """Of what should be fresh, trainable and random parameters."""
        values = tensor.detach().double()
        mean, size = values.mean().item(), values.square().mean().sqrt().item()
        if not math.isfinite(size):
            self.refuse(f"has NaN or infinity in its {noun}.")
        constant = values.numel() > 1 and values.min() == values.max()
        off_centre = abs(mean) > size * max(0.5, 6 / math.sqrt(values.numel()))
        if size and (constant or off_centre or values.count_nonzero() < values.numel() / 2):
            self.change(f"has {noun} that do not look randomly drawn around 0", "they become such, of the same size")
        content = rounded(mean, 12), rounded(size, 12)  # a copy is as correlated as the original
        factor, used_before = self._origin(tensor, noun)
        if used_before or (size and not constant and content in self.record.contents):
            self.change(f"shares its {noun} with an earlier layer or call", "it gets its own")
        self.record.contents.add(content)
        return Spread(size / factor, factor)

    def has_size_one(self, size: float, count: int, relative: str = "they get size 1") -> bool:
        """For weights whose layer has no setting for their size."""
        if differs := abs(size - 1) > 5 / math.sqrt(2 * count):  # five standard errors
            self.change(f"has weights of size {size:.2g}, where its limit has 1", relative)
        return not differs

    def _origin(self, tensor: Tensor, noun: str) -> tuple[float, bool]:
        """Its factor, and whether its parameters were used before. The gradient of its sum shows both."""
        if not (tensor.requires_grad and self.record.parameters):
            self.change(f"has frozen {noun}, which a network's NTK cannot leave out", "they count as trainable")
            return 1.0, False
        found = torch.autograd.grad(tensor.sum(), self.record.parameters, retain_graph=True, allow_unused=True)
        counts = {number: count.to_dense() for number, count in enumerate(found) if count is not None}
        factor = max((count.abs().max().item() for count in counts.values()), default=1.0)
        once = sum(int((count.abs() == factor).sum()) for count in counts.values())
        if not once == sum(int(count.count_nonzero()) for count in counts.values()) == tensor.numel():
            self.change(f"computes its {noun} from other parameters", "they count as parameters themselves")
            factor = 1.0
        uses, again = self.record.uses, False
        for number, count in counts.items():
            again |= number in uses and bool((uses[number] & (count != 0)).any())
            uses[number] = uses.get(number, False) | (count != 0)
        return factor, again


def rounded(value: float, digits: int = 6) -> float:
    """A measured spread is far less certain than this, and the network prints better."""
    return float(f"{value:.{digits}g}")
