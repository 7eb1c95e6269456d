"""Watching a module run on one sample: how it uses each weight, and how much memory its derivatives will take."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from widelimit._util.errors import WidelimitError
from widelimit.empirical.batches import Batch
from widelimit.empirical.function import ModuleFunction, going_backward
from widelimit.empirical.uses import Use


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

    @classmethod
    def of(cls, function: ModuleFunction, samples: Iterable[tuple[Batch, int]]) -> "Survey":
        survey = cls()
        for batch, row in samples:
            with function.one_run(), going_backward():
                survey._watch(function, batch.inputs([row], function.like))
        return survey

    def _watch(self, function: ModuleFunction, x: Any) -> None:
        weights = {name: function.state[name].detach().requires_grad_() for name in function.names}
        watcher = _Watcher(weights, function.state.values(), self)
        with watcher:
            output = function(weights, x)
        if self.outputs not in (0, output.numel()):
            raise WidelimitError(
                f"The module has {self.outputs:,} outputs for one sample and {output.numel():,} for another. Pad the "
                "inputs to one shape, or pick the same number of outputs with output=."
            )
        self.outputs = output.numel()
        self.positions |= watcher.positions

        # Walk the graph and step over each use. A weight that is still reached also matters in another way: through
        # other arithmetic, or through a derivative that the module itself takes.
        leaves = {_node(weight): name for name, weight in weights.items()}
        pending, seen = [_node(output)], {None}
        while pending:
            if (node := pending.pop()) in seen:
                continue
            seen.add(node)
            if node.name() == "CheckpointFunctionBackward":
                raise WidelimitError("Gradient checkpointing hides the layers' weights. Turn it off.")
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


@cache
def _saved_by(node_type: type) -> list[str]:
    return [name.removeprefix("_raw") for name in dir(node_type) if name.startswith("_raw_saved_")]


def _node(value: Any) -> Any:
    return get_gradient_edge(value).node if isinstance(value, Tensor) and value.requires_grad else None


def _storage(value: Tensor) -> tuple[int, int]:
    """Its address and its bytes. Views share them."""
    try:
        return value.untyped_storage().data_ptr(), value.untyped_storage().nbytes()
    except RuntimeError:  # a sparse tensor has none, nor has one inside torch.func
        return id(value), value.numel() * value.element_size()


class _Watcher(TorchFunctionMode):
    def __init__(self, weights: dict[str, Tensor], state: Iterable[Tensor], survey: Survey) -> None:
        super().__init__()
        self._names, self._survey = {id(weight): name for name, weight in weights.items()}, survey
        self._existing = {_storage(value)[0] for value in state}
        self.tensors: dict[int, tuple[int, Tensor]] = {}  # each is kept, so that its address is not used again
        self.shortcuts: dict[Any, tuple[str, list[Any]]] = {}
        self.positions: Counter[str] = Counter()

    def count(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            address, size = _storage(value)
            if address not in self._existing:
                self.tensors[address] = size, value
        return value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, survey = self.count(func(*args, **(kwargs or {}))), self._survey
        if "conv" in getattr(func, "__name__", "") and len(args) > 1 and getattr(args[1], "ndim", 0) > 2:
            # PyTorch may unfold the patches, and reorder the weight.
            patches = math.prod(args[1].shape[2:]) * (result if "transpose" in func.__name__ else args[0]).nbytes
            survey.largest_bytes = max(survey.largest_bytes, patches)
            survey.fixed_bytes = max(survey.fixed_bytes, 2 * args[1].nbytes)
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
