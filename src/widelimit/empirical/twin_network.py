"""A whole twin. It takes what the kernel takes, and runs the samples of each size together."""

import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from widelimit._util.errors import ArchitectureError, WidelimitError
from widelimit._util.ragged import Graph, Ragged
from widelimit._util.rows import real_numbers
from widelimit.empirical.twin_layers import Samples, through
from widelimit.networks.containers import leaves
from widelimit.networks.layers import Aggregate, Embedding, Layer
from widelimit.networks.lowering import Signal, entering

_Layer = TypeVar("_Layer", bound=Layer)


class FiniteNetwork(nn.Module):
    """Stores know its `forward`, which takes one shape. So `__call__` leads other inputs round it."""

    like: Tensor
    _net: Layer | None = None  # an older pickle lacks it

    def __init__(
        self, net: Layer, layers: nn.Sequential, shape: tuple[int, ...], channels_first: bool, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self._net, self.layers, self.input_shape, self.channels_first = net, layers, shape, channels_first
        self.register_buffer("like", torch.empty(0, dtype=dtype), persistent=False)  # follows .to(device, dtype)

    def forward(self, x: ArrayLike | Tensor) -> Tensor:
        x = (x if isinstance(x, Tensor) else torch.from_numpy(np.array(x, np.float64))).to(self.like)
        if x.shape[1:] != self.input_shape:
            raise WidelimitError(
                f"This network was built for samples of shape {self.input_shape}, with the samples on the first axis, "
                f"but its input has shape {tuple(x.shape)}."
            )
        return self.layers(x.movedim(1, -1)).movedim(-1, 1) if self.channels_first else self.layers(x)

    def __call__(self, x: Any) -> Any:
        if self._net is None or len(self.input_shape) == 1 or _shape(x)[1:] == self.input_shape:
            return super().__call__(x)
        return self._by_size(x)

    def _by_size(self, x: Any) -> Tensor | list[Tensor]:
        """A list, if the results differ in shape too."""
        groups = [(rows, self._checked(rows, values, edges)) for rows, values, edges in self._groups(x)]
        results = [through(self.layers, samples.values, samples) for _, samples in groups]
        results = [one.movedim(-1, 1) for one in results] if self.channels_first else results
        if len(results) == 1:
            return results[0]
        order = np.argsort(np.concatenate([rows for rows, _ in groups]))
        if len({one.shape[1:] for one in results}) == 1:
            return torch.cat(results)[torch.from_numpy(order)]
        singles = [one for result in results for one in result]
        return [singles[at] for at in order]

    def _groups(self, x: Any) -> Iterator[tuple[Any, Tensor, Tensor | None]]:
        """The rows of each size, their values in the order of `input_shape`, and their adjacency matrices."""
        edges = self._first(Aggregate) is not None
        if isinstance(x, Graph):
            raise WidelimitError("The input is one Graph, but must be a list of them. Pass [graph].")
        if not (isinstance(x, list | tuple | Ragged) or getattr(x, "dtype", None) == np.dtype(object)):
            yield range(len(values := torch.atleast_1d(_tensor(x)))), values, None
        elif not len(items := x.items if isinstance(x, Ragged) else list(x)):
            raise WidelimitError("The input is empty. Pass at least one sample.")
        elif any(isinstance(one, Graph) for one in items):
            channels = (graphs := Ragged.of("the input", items)).shape[-1]
            for rows, stacked in graphs.groups(edges=edges):
                nodes, adjacency = _tensor(stacked[..., :channels]), _tensor(stacked[..., channels:]) if edges else None
                yield rows, nodes.mT if self.channels_first else nodes, adjacency
        elif edges and isinstance(x, tuple) and len(x) == 2 and (nodes := _tensor(x[0])).ndim > len(self.input_shape):
            yield range(len(nodes)), nodes, _tensor(x[1])
        else:
            tensors, by_shape = list(map(_tensor, items)), defaultdict(list)
            for row, sample in enumerate(tensors):
                by_shape[sample.shape].append(row)
            yield from ((rows, torch.stack([tensors[row] for row in rows]), None) for rows in by_shape.values())

    def _checked(self, rows: Any, x: Tensor, adjacency: Tensor | None) -> Samples:
        shape, embedding = tuple(x.shape[1:]), self._first(Embedding)
        if shape != self.input_shape and (reason := self._misfit(shape)):
            raise WidelimitError(
                f"This network was built for samples of shape {self.input_shape}, with the samples on the first axis, "
                f"but sample {min(rows, default=0)} (counting from 0) has shape {shape}. {reason}".strip()
            )
        x = x.movedim(1, -1) if self.channels_first else x
        if adjacency is not None and adjacency.shape != (needed := (len(x), x.shape[1], x.shape[1])):
            raise WidelimitError(f"The adjacency matrices must have shape {needed}, not {tuple(adjacency.shape)}.")
        values = _tokens(rows, x, embedding.vocabulary).to(self.like.device) if embedding else x.to(self.like)
        return Samples(values, None if adjacency is None else adjacency.to(self.like))

    def _misfit(self, shape: tuple[int, ...]) -> str | None:
        channels, built = 0 if self.channels_first else -1, self._lowered(self.input_shape)
        if len(shape) != len(self.input_shape) or 0 in shape:
            return "Give it the same axes."
        if not built.vocabulary and shape[channels] != self.input_shape[channels]:
            return "Give it as many channels."
        if any(map(operator.gt, shape, self.input_shape)):
            return "Build the network for the largest size."
        try:
            flattened = self._lowered(shape).flattened
        except ArchitectureError as error:
            return str(error)
        return None if flattened == built.flattened else "Flatten takes only one size. Use GlobalAvgPool()."

    def _first(self, kind: type[_Layer]) -> _Layer | None:
        assert self._net is not None
        return next((layer for layer in leaves(self._net) if isinstance(layer, kind)), None)

    def _lowered(self, shape: tuple[int, ...]) -> Signal:
        assert self._net is not None
        shape = (*shape[1:], shape[0]) if self.channels_first else shape
        return entering(shape).through(self._net)


class GeneralNetwork(FiniteNetwork):
    """For a network whose layers need the samples as they came: tokens, edges, or the keys to their masks."""

    __call__ = nn.Module.__call__

    def forward(self, x: Any) -> Any:
        return self._by_size(x)


def _shape(x: Any) -> tuple[int, ...]:
    """Or nothing, if the samples differ. A store's record of the calls must not see it."""
    with torch._C.DisableTorchFunction():
        try:
            return tuple(x.shape if isinstance(x, Tensor) else np.shape(x))
        except (ValueError, TypeError, RuntimeError):
            return ()


def _tensor(x: Any) -> Tensor:
    return x if isinstance(x, Tensor) else torch.from_numpy(np.array(real_numbers("The input", x), np.float64))


def _tokens(rows: Any, x: Tensor, vocabulary: int) -> Tensor:
    tokens = x.long()
    # Under vmap no value can be read. PyTorch itself still refuses a token that is out of range.
    if not torch._C._functorch.is_functorch_wrapped_tensor(x):
        for row, position in ((tokens != x) | (tokens < 0) | (tokens >= vocabulary)).nonzero()[:1].tolist():
            raise WidelimitError(
                f"Sample {rows[row]} (counting from 0) has the token {x[row, position]:g} at position {position}, but "
                f"the Embedding takes whole numbers from 0 to {vocabulary - 1}."
            )
    return tokens
