"""Watching a module run on one sample: how it uses each weight, and how much memory its derivatives will take."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from widelimit._util.errors import WidelimitError
from widelimit.empirical.batches import Batch, ModuleInputs
from widelimit.empirical.function import ModuleFunction, going_backward
from widelimit.empirical.working_copy import Args, Kwargs, TorchCall, storage_address

_CONVOLUTION = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_EMBEDDING = ("input", "weight", "padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse")
_CALLS: dict[TorchCall, tuple[str, tuple[str, ...]]] = {
    functional.linear: ("linear", ("input", "weight", "bias")),
    torch.addmm: ("product", ("bias", "input", "weight")),
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), ("product", ("input", "weight"))),
    **dict.fromkeys((functional.conv1d, functional.conv2d, functional.conv3d), ("convolution", _CONVOLUTION)),
    functional.embedding: ("embedding", _EMBEDDING),
}
# With any other value, the gradient has another form.
_USUAL = {"groups": 1, "alpha": 1, "max_norm": None, "scale_grad_by_freq": False, "out": None}


class Use(NamedTuple):
    """A call that uses a weight as a matrix. Its gradient is then Σₜ signalₜ ⊗ inputₜ, over the call's positions t."""

    kind: str
    arguments: dict[str, Any]

    @classmethod
    def of(cls, func: TorchCall, args: Args, kwargs: Kwargs) -> "Use | None":
        kind, names = _CALLS.get(func, ("", ()))
        arguments: dict[str, Any] = dict(zip(names, args, strict=False))
        if "weight" not in arguments or not torch.is_grad_enabled():
            return None
        arguments |= kwargs
        usual = all(arguments.get(name, value) == value for name, value in _USUAL.items())
        matrix = kind == "convolution" or arguments["weight"].ndim == 2
        dense = arguments["input"].layout == torch.strided
        return cls(kind, arguments) if usual and matrix and dense else None

    @property
    def weight(self) -> Tensor:
        return self.arguments["weight"]

    @property
    def widths(self) -> tuple[int, int]:
        """The values in one position's input, and in its signal."""
        rows, columns = len(self.weight), math.prod(self.weight.shape[1:])
        return {"product": (rows, columns), "embedding": (1, columns)}.get(self.kind, (columns, rows))

    def inputs(self) -> Tensor:
        """A new (positions, width) tensor. An embedding's holds its tokens, and −1 where it has no gradient."""
        x = self.arguments["input"].detach()
        if self.kind == "convolution":
            return self._patches(x).reshape(-1, self.widths[0])
        if self.kind == "embedding":
            padding = self.arguments.get("padding_idx")
            x = x.long() if padding is None else torch.where(x == padding % len(self.weight), -1, x.long())
        return x.reshape(-1, self.widths[0]).clone()

    def _patches(self, x: Tensor) -> Tensor:
        """A view of a copy. With the channels last, a patch is a few long runs of memory."""
        axes = self.weight.ndim - 2

        def per_axis(name: str, usual: int) -> list[int]:
            value = self.arguments.get(name, usual)
            return [value] * axes if isinstance(value, int) else list(value) * (axes // len(value))

        gaps, padding = per_axis("dilation", 1), self.arguments.get("padding")
        reaches = [gap * (size - 1) for gap, size in zip(gaps, self.weight.shape[2:], strict=True)]
        if isinstance(padding, str):
            totals = reaches if padding == "same" else [0] * axes
        else:
            totals = [2 * zeros for zeros in per_axis("padding", 0)]
        x = functional.pad(x, [side for total in reversed(totals) for side in (total // 2, total - total // 2)])
        x = x.movedim(-axes - 1, -1).contiguous()
        for reach, stride, gap in zip(reaches, per_axis("stride", 1), gaps, strict=True):
            x = x.unfold(-axes - 1, reach + 1, stride)[..., ::gap]
        return x.movedim(-axes - 1, -1)

    def signals(self, gradients: Tensor) -> Tensor:
        """From the gradients of several outputs by the call's result, to (positions, outputs, width)."""
        if self.kind == "convolution":
            gradients = gradients.movedim(1 - self.weight.ndim, -1)
        return gradients.reshape(len(gradients), -1, self.widths[1]).transpose(0, 1)


@dataclass
class Survey:
    """Over the samples seen, each size is the largest."""

    outputs: int = 0
    used: set[str] = field(default_factory=set)  # the weights that the output depends on
    irregular: set[str] = field(default_factory=set)  # those of them whose gradient is not only from `Use`s of one kind
    forms: dict[str, tuple[str, int, int]] = field(default_factory=dict)  # a weight's kind of use, and its widths
    positions: Counter[str] = field(default_factory=Counter)
    forward_bytes: int = 0  # all tensors of a forward pass
    largest_bytes: int = 0  # the largest of them
    fixed_bytes: int = 0  # whatever the batch
    misleads_vmap: bool = False  # PyTorch's batched derivative of cdist is silently wrong

    @classmethod
    def of(cls, function: ModuleFunction, samples: Iterable[tuple[Batch, int]]) -> "Survey":
        survey = cls()
        for batch, row in samples:
            with function.one_run(), going_backward():
                survey._watch(function, batch.inputs([row], function.like))
        return survey

    def _watch(self, function: ModuleFunction, x: ModuleInputs) -> None:
        weights = {name: function.state[name].detach().requires_grad_() for name in function.names}
        watcher = _Watcher(weights, function.state.values(), self)
        with watcher:
            output = function(weights, x)
        self.outputs = same_outputs(self.outputs, output.numel())
        self.positions |= watcher.positions

        # Walk the graph and step over each use. A weight that is still reached also matters in another way: through
        # other arithmetic, or through a derivative that the module itself takes.
        leaves = {_node(weight): name for name, weight in weights.items()}
        pending, seen = [_node(output)], set()
        while pending:
            if (node := pending.pop()) is None or node in seen:
                continue
            seen.add(node)
            if node.name() == "CheckpointFunctionBackward":
                raise WidelimitError("Gradient checkpointing hides the layers' weights. Turn it off.")
            self.misleads_vmap |= node.name() == "CdistBackward0"
            if node in watcher.shortcuts:
                name, others = watcher.shortcuts[node]
                self.used.add(name)
                pending += [_node(other) if isinstance(other, Tensor) else other for other in others]
            elif node in leaves:
                self.used.add(leaves[node])
                self.irregular.add(leaves[node])
            else:
                pending += [earlier for earlier, _ in node.next_functions]
                for attribute in _saved_by(node.__class__):  # a composite call, such as attention, hides these tensors
                    watcher.count(getattr(node, attribute, None))
        sizes = [size for size, _ in watcher.tensors.values()]
        self.forward_bytes = max(self.forward_bytes, sum(sizes))
        self.largest_bytes = max([self.largest_bytes, *sizes])


def same_outputs(before: int, found: int) -> int:
    """`before` is 0 at the first sample."""
    if before not in (0, found):
        raise WidelimitError(
            f"The module has {before:,} outputs for one sample and {found:,} for another. Pad the inputs to one shape, "
            "or pick the same number of outputs with output=."
        )
    return found


@cache
def _saved_by(node_type: type) -> list[str]:
    return [name.removeprefix("_raw") for name in dir(node_type) if name.startswith("_raw_saved_")]


def _node(value: object) -> Node | None:
    return get_gradient_edge(value).node if isinstance(value, Tensor) and value.requires_grad else None


def _storage(value: Tensor) -> tuple[int, int]:
    """Its address and its bytes. Views share them."""
    if address := storage_address(value):
        return address, value.untyped_storage().nbytes()
    return id(value), value.numel() * value.element_size()


class _Watcher(TorchFunctionMode):
    def __init__(self, weights: dict[str, Tensor], state: Iterable[Tensor], survey: Survey) -> None:
        super().__init__()
        self._names, self._survey = {id(weight): name for name, weight in weights.items()}, survey
        self._existing = {_storage(value)[0] for value in state}
        self.tensors: dict[int, tuple[int, Tensor]] = {}  # each is kept, so that its address is not used again
        self.shortcuts: dict[Node, tuple[str, list[Node | Tensor]]] = {}
        self.positions: Counter[str] = Counter()

    def count(self, value: object) -> None:
        if isinstance(value, Tensor):
            address, size = _storage(value)
            if address not in self._existing:
                self.tensors[address] = size, value

    def __torch_function__(
        self, func: TorchCall, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        result, survey = func(*args, **(kwargs or {})), self._survey
        self.count(result)
        match args:
            case (Tensor() as x, Tensor() as weight, *_) if "conv" in getattr(func, "__name__", "") and weight.ndim > 2:
                # PyTorch may unfold the patches, and reorder the weight.
                patches = math.prod(weight.shape[2:]) * (result if "transpose" in func.__name__ else x).nbytes
                survey.largest_bytes = max(survey.largest_bytes, patches)
                survey.fixed_bytes = max(survey.fixed_bytes, 2 * weight.nbytes)
        if (use := Use.of(func, args, kwargs or {})) is None:
            return result
        positions = result.numel() // use.widths[1]
        if name := self._names.get(id(use.weight)):
            if survey.forms.setdefault(name, (use.kind, *use.widths))[0] != use.kind:
                survey.irregular.add(name)
            self.positions[name] += positions
            result = result.clone()  # it may be a view, which would lose its node if it were changed in place
            others = (x for key, x in use.arguments.items() if key != "weight" and isinstance(x, Tensor))
            if result.grad_fn:
                self.shortcuts[result.grad_fn] = name, [x.grad_fn or x for x in others]
        return result
