"""Reading a network from a PyTorch module."""

import warnings
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from widelimit._util.errors import ArchitectureError, WidelimitError
from widelimit.empirical.batches import Batch, ModuleInputs
from widelimit.empirical.function import ModuleFunction, Output, differentiating
from widelimit.empirical.reading import joins, pointwise, shapes, weights, windows
from widelimit.empirical.reading.calls import Call, Record, UnreadableError
from widelimit.empirical.reading.flows import Flow
from widelimit.empirical.reading.tracing import Trace, all_arguments, operation, writes_in_place
from widelimit.empirical.reading.twins import remeasured
from widelimit.empirical.reading.values import Value
from widelimit.empirical.twin_network import FiniteNetwork
from widelimit.networks.containers import Serial

_READERS = {**joins.READERS, **pointwise.READERS, **shapes.READERS, **weights.READERS, **windows.READERS}
_TAKE_SEVERAL_VALUES = ("view_as", "reshape_as", "type_as", "scaled_dot_product_attention")
_TAKE_CIRCULAR_PADDING = {f"{kind}{axes}d" for kind in ("conv", "avg_pool", "max_pool") for axes in (1, 2, 3)}


def from_torch(module: nn.Module, example: ModuleInputs, *, replace: bool = False, output: Output = None) -> Serial:
    """The network that `module` is, with each `w_std` and `b_std` from the spread of its weights.

    **The module's own NTK is that of `Kernel(net, parametrization="standard")`**, not of the default. Its LayerNorm
    gains and biases add terms that vanish relative to the width. A bias that is all 0 gets `b_std=1e-10`, since it is
    still trained.

    Args:
        module: A PyTorch module. Its dropout counts in training mode only.
        example: A batch as the module takes it.
        replace: A layer with no limit, such as max pooling or batch normalization, is an error that names it. With
            this it becomes its nearest relative, and one warning lists the changes.
        output: Picks a tensor from what the module returns: a key, a position or a function.

    Returns:
        The network, which takes its channels last.

    Examples:
        >>> import torch, widelimit as wl
        >>> from torch import nn
        >>> module = nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(256, 10))
        >>> [type(layer).__name__ for layer in wl.from_torch(module, torch.ones(1, 3, 4, 4)).layers]
        ['Conv', 'Relu', 'Flatten', 'Dense']
    """
    if not isinstance(replace, bool):
        raise WidelimitError(f"replace must be True or False, not {replace!r:.80}.")
    function = ModuleFunction.of(module, output, None)
    cards = [function.like.device] if function.like.is_cuda else []
    with differentiating(), torch.random.fork_rng(cards):
        net, record = _of_twin(module, replace) or _of_any(function, example, replace)
    if changes := record.changes:
        lines = (
            f"\n- {'Each of these' if at[1:] else 'This'} {text}: {', '.join(at)}." for text, at in changes.items()
        )
        warnings.warn(f"The network differs from the module.{''.join(lines)}", stacklevel=2)
    return net


def _of_twin(module: nn.Module, replace: bool) -> tuple[Serial, Record] | None:
    if not isinstance(module, FiniteNetwork) or module._net is None:
        return None
    try:
        net = remeasured(module._net, module, record := Record.of(module, replace))
    except UnreadableError as error:
        raise ArchitectureError(str(error)) from None
    return net if isinstance(net, Serial) else Serial(net), record


def _of_any(function: ModuleFunction, example: ModuleInputs, replace: bool) -> tuple[Serial, Record]:
    trace, failures = Trace.of(function, function.runnable().accepted(Batch.of("example", example))), []
    for start in _starts(trace.source.meta["val"].shape):
        walk = _Walk(trace, Record.of(function.module, replace))
        try:
            result = walk.from_input(start)
        except UnreadableError as error:
            failures.append((walk.done, str(error)))
        else:
            return Serial(*(link.layer for link in result.flow.chain[1:])), walk.record
    raise ArchitectureError(max(failures, key=lambda failure: failure[0])[1])  # of the start that got furthest


def _starts(shape: torch.Size) -> list[Value]:
    """The input with its channels first, last, and on no axis. Only the layers show which of these the module means."""
    samples, *sizes = shape
    starts = [Value.in_order(Flow.start([*sizes[1:], sizes[0]]), samples)] if sizes else []
    starts += [Value.in_order(Flow.start(sizes), samples, -1)] if sizes[1:] else []
    return [*starts, Value(Flow.start([*sizes, 1]), torch.arange(shape.numel()).view(shape))]


class _Walk:
    """What depends on the input is a Value. The rest, such as a transposed weight, is computed."""

    def __init__(self, trace: Trace, record: Record) -> None:
        self.trace, self.record, self.done = trace, record, 0

    def from_input(self, start: Value) -> Value:
        trace = self.trace
        known: dict[Node, Any] = {**trace.tensors, trace.source: start}
        readers = Counter(earlier for node in trace.steps for earlier in node.all_input_nodes)
        for place in trace.own_derivatives:
            self.record.change(place, "has an autograd.Function with its own gradients", "it gets the ordinary ones")
        for node in trace.steps:
            known[node] = self._read(node, known)
            self.done += 1
            for earlier in node.all_input_nodes:
                readers[earlier] -= 1
                if not readers[earlier]:
                    del known[earlier]
        return self._finished(known[trace.result])

    def _finished(self, result: Value) -> Value:
        if result.wrapped:
            raise UnreadableError("the module", "ends in a circular padding, which no layer is.")
        result = result.flattened() if result.places.ndim <= 2 else result
        reached = result.sites.flatten().cummax(0).values
        if reached[0] or (reached.diff() > 1).any():
            self.record.change("the module", "returns its samples or positions in another order", "they keep theirs")
        return result

    def _current(self, found: Any) -> Any:
        return found.on(self.record.gaussian_sums.get(found.flow, found.flow)) if isinstance(found, Value) else found

    def _read(self, node: Node, known: dict[Node, Any]) -> object:
        def on_places(places: Tensor) -> Any:
            return target(places, *map_aggregate(args[1:], _beside_places), **kwargs)

        target: Any = node.target
        given: Any = node.args, node.kwargs, all_arguments(node)
        args, kwargs, arguments = map_arg(given, lambda earlier: self._current(known[earlier]))
        operands: list[object] = []
        map_aggregate((args, kwargs), operands.append)
        values = [one for one in operands if isinstance(one, Value)]
        call = Call(operation(node), self.trace.place(node), on_places, node.meta.get("val"), self.record)
        if node.op != "call_function":
            call.refuse("runs without gradients, under autocast or under a condition, which no layer does.")
        if not values:
            return target(args[0].clone(), *args[1:], **kwargs) if writes_in_place(node) else target(*args, **kwargs)
        if any(one.wrapped for one in values) and call.name not in _TAKE_CIRCULAR_PADDING:
            call.refuse("follows a circular padding, which only a convolution or a pool may do.")
        subject = arguments[1 if call.name in ("embedding", "addmm") else 0]
        usual = isinstance(subject, Value) and (len(values) == 1 or call.name in _TAKE_SEVERAL_VALUES)
        try:
            if call.name in _READERS and (usual or call.name in (*joins.READERS, "getitem")):
                return _READERS[call.name](call, *arguments)
            return _unknown(call, values[0], sum(isinstance(one, Value | Tensor) for one in operands))
        except WidelimitError as error:
            call.refuse(f"has no limit here. {error}")


def _beside_places(argument: Any) -> Any:
    return (
        argument.places if isinstance(argument, Value) else argument.cpu() if isinstance(argument, Tensor) else argument
    )


def _unknown(call: Call, x: Value, tensors: int) -> Value:
    problem = f"uses {call.name}{' in a way that' if call.name in _READERS else ', which'} widelimit cannot read"
    if tensors > 1 or not isinstance(call.result, Tensor) or call.result.shape != x.places.shape:
        call.refuse(f"{problem}. Describe the network with widelimit's layers instead.")
    call.change(problem, "that is left out")
    return x
