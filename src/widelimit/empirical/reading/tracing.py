"""A module's forward pass as a list of ATen operations, from torch.export."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.export.graph_signature import InputKind
from torch.fx import Node

from widelimit._util.errors import ArchitectureError
from widelimit.empirical.batches import Batch
from widelimit.empirical.function import ModuleFunction, call_arguments, picked
from widelimit.empirical.snapshot import tensors_in

_SAMPLES = [0, -1]  # two show which axis holds the samples


class _OneOutput(nn.Module):
    def __init__(self, function: ModuleFunction, batch: Batch) -> None:
        super().__init__()
        self.module, self._output, self._filled = function.module, function.output, batch.filled

    def forward(self, *arrays: Tensor) -> Tensor:
        args, kwargs = call_arguments(self.module, self._filled(arrays))
        return picked(self.module(*args, **kwargs), self._output)


@dataclass(frozen=True)
class Trace:
    module: nn.Module
    source: Node  # the input
    steps: list[Node]  # those that the result depends on, in order
    result: Node
    tensors: dict[Node, Tensor]  # the parameters, buffers and constants
    own_derivatives: list[str]  # the layers that use an autograd.Function, which the graph does not show

    @classmethod
    def of(cls, function: ModuleFunction, batch: Batch) -> Self:
        own_derivatives: list[str] = []
        program = _exported(function, batch, own_derivatives)
        nodes = list(program.graph.nodes)
        (name,) = program.graph_signature.user_outputs
        result = next(node for node in nodes if node.name == name)
        needed = {result}
        for node in reversed(nodes):
            needed.update(node.all_input_nodes if node in needed else ())
        held, sources, tensors = {**program.state_dict, **program.constants}, [], {}
        for node, given in zip(nodes, program.graph_signature.input_specs, strict=False):
            if given.kind != InputKind.USER_INPUT:
                tensors[node] = held[given.target or ""]
            elif node in needed:
                sources.append(node)
        if len(sources) != 1:
            raise ArchitectureError(
                f"The module's output depends on {len(sources)} of the example's arrays, but a network takes one. "
                "Leave out masks and other inputs."
            )
        steps = [node for node in nodes if node in needed and node.op != "placeholder"]
        trace = cls(function.module, sources[0], steps, result, tensors, own_derivatives)
        trace._refuse_hidden_writes(nodes, needed)
        return trace

    def layers(self, node: Node) -> Iterator[tuple[str, nn.Module]]:
        """Those that are running, by their paths in the module, from the outside in."""
        yield "", self.module
        for path, _ in node.meta.get("nn_module_stack", {}).values():
            if path.startswith("module."):
                yield path.removeprefix("module."), self.module.get_submodule(path.removeprefix("module."))

    def place(self, node: Node) -> str:
        *_, (path, layer) = self.layers(node)
        owner = _named(path, layer)
        is_one_operation = type(layer).__module__.startswith("torch.nn") and not any(layer.children())
        return owner if is_one_operation else f"the call of {operation(node)} in {owner}"

    def _refuse_hidden_writes(self, nodes: list[Node], needed: set[Node]) -> None:
        """The graph follows a tensor that is changed in place, but not the other views of its memory."""
        views: dict[Node, list[Node]] = {}
        overwritten: dict[Node, Node] = {}
        for node in nodes:
            for earlier in node.all_input_nodes if node in needed or node.op == "output" else ():
                if earlier in overwritten:
                    raise ArchitectureError(
                        f"In the module, {self.place(overwritten[earlier])} writes in place to memory that another "
                        "tensor shares and that is read later. Write it out of place."
                    )
            first = node.args[0] if node.args else None
            views[node] = views[first] if isinstance(first, Node) and _shares_memory(node) else []
            if writes_in_place(node):
                overwritten |= dict.fromkeys(views[node], node)
            views[node].append(node)


def _named(path: str, layer: nn.Module) -> str:
    return f"layer {path!r} ({type(layer).__name__})" if path else f"the module ({type(layer).__name__})"


def _without_weights(attend: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    return attend(*args, **kwargs) if args[4:] else attend(*args, **kwargs | {"need_weights": False})


def _exported(function: ModuleFunction, batch: Batch, own_derivatives: list[str]) -> torch.export.ExportedProgram:
    layers, seen = [(path, layer, layer.training) for path, layer in function.module.named_modules()], set[object]()

    def watch(path: str, layer: nn.Module, _: object, result: object) -> None:
        pending = [tensor.grad_fn for tensor in tensors_in(result)]
        while pending:
            if (step := pending.pop()) is not None and step not in seen:
                seen.add(step)
                own_derivatives.extend([_named(path, layer)] * isinstance(step, BackwardCFunction))
                pending += [earlier for earlier, _ in step.next_functions]

    # The snapshot hides whatever the pass would leave in the layers, such as a cache of fake tensors.
    with function.snapshot.installed(function.snapshot.originals), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they are about deploying the program
        for path, layer, training in layers:
            layer.training = training
            layer.register_forward_hook(partial(watch, path))
            if isinstance(layer, nn.MultiheadAttention):  # it is then one operation
                layer.forward = partial(_without_weights, layer.forward)  # type: ignore[method-assign]
        try:
            example = tuple(batch.tensors(_SAMPLES, function.like))
            return torch.export.export(_OneOutput(function, batch), example, strict=False)
        except Exception as error:
            raise ArchitectureError(
                f"torch.export cannot follow the module ({str(error).strip().splitlines()[0]:.200}). Its forward pass "
                "must not branch on the values, nor leave PyTorch."
            ) from error


def operation(node: Node) -> str:
    """Such as "relu", for aten.relu_.default too."""
    return getattr(node.target, "__name__", str(node.target)).partition(".")[0].rstrip("_")


def _schema(node: Node) -> Any:
    return getattr(node.target, "_schema", None)


def writes_in_place(node: Node) -> bool:
    return bool(_schema(node) and _schema(node).is_mutable)


def _shares_memory(node: Node) -> bool:
    declared = _schema(node) and any(result.alias_info for result in _schema(node).returns)
    return bool(declared) or operation(node) in ("getitem", "dropout", "feature_dropout", "type_as")


def all_arguments(node: Node) -> list[Any]:
    """In the order of the operation's schema, with its defaults."""
    later = _schema(node).arguments[len(node.args) :] if _schema(node) else []
    return [*node.args, *(node.kwargs.get(one.name, one.default_value) for one in later)]
