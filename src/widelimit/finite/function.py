"""Any module as a pure function of its weights and its inputs."""

import inspect
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from widelimit.core.errors import WidelimitError
from widelimit.finite.batches import Batch

Output: TypeAlias = Callable[[Any], Tensor] | str | int | None
Parameters: TypeAlias = Iterable[str | Tensor | nn.Module] | str | Tensor | nn.Module | None

_ONE_CALL_AT_A_TIME = threading.RLock()  # a call swaps the module's weights while it runs


@dataclass(frozen=True, eq=False)
class ModuleFunction:
    module: nn.Module
    state: dict[str, Tensor]  # every parameter and buffer, detached; a shared one appears once
    names: tuple[str, ...]  # the parameters to differentiate by
    output: Output

    @classmethod
    @torch.inference_mode(False)
    def of(cls, module: object, output: Output, parameters: Parameters, *, snapshot: bool = False) -> Self:
        if not isinstance(module, nn.Module):
            hint = " Build one with to_torch(net, input_shape)." if type(module).__module__.startswith("wide") else ""
            raise WidelimitError(f"module must be a torch.nn.Module, not a {type(module).__name__}.{hint}")
        if not (output is None or callable(output) or isinstance(output, str | int)):
            raise WidelimitError(f"output must be a key, a position or a function, not {output!r:.80}.")
        _check_layers(module)
        state = {
            name: value.detach().clone() if snapshot else value.detach() for name, value in module.named_parameters()
        }
        state |= {name: value.detach().clone() for name, value in module.named_buffers()}
        return cls(module, state, _chosen(module, parameters), output)

    @property
    def like(self) -> Tensor:
        """A tensor of the module's dtype, on its device."""
        return next((value for value in self.state.values() if value.is_floating_point()), torch.empty(0))

    @property
    def precision(self) -> float:
        return min(100 * torch.finfo(self.like.dtype).eps, 0.02)

    def with_parameters(self) -> Self:
        if not self.names:
            raise WidelimitError("The module has no parameter that requires a gradient. Name some with parameters=.")
        return self

    def raw(self, weights: Mapping[str, Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What the module returns in evaluation mode, with `weights` in place of those of its own."""
        # The plain form of attention is the only one with batched and forward derivatives.
        with _evaluating(self.module, {**self.state, **weights}), sdpa_kernel(SDPBackend.MATH):
            return self.module(*args, **kwargs)

    def __call__(self, weights: Mapping[str, Tensor], x: Any) -> Tensor:
        return picked(self.raw(weights, *_arguments(self.module, x)), self.output)

    def checked(self, name: str, x: Any) -> Batch:
        """The inputs, once the module has run on them and treated each sample on its own."""
        batch = Batch.of(name, x)

        def run(rows: list[int]) -> Tensor:
            return self({}, batch.inputs(rows, self.like)).detach()

        try:
            run([0])
        except WidelimitError:
            raise
        except Exception as error:
            batch = replace(batch, floats=True)  # integers are tokens to one module, and numbers to another
            try:
                run([0])
            except Exception:
                raise WidelimitError(f"The module fails on one sample of {name}: {error}") from error
        alone, together = torch.stack([run([0]).flatten(), run([-1]).flatten()]), run([0, -1]).flatten()
        check_finite(alone)
        tolerance = 4 * torch.finfo(alone.dtype).eps ** 0.4 * alone.abs().max().clamp(min=1e-2)
        if alone.numel() != together.numel() or (alone.flatten() - together).abs().max() > tolerance:
            raise WidelimitError(
                "A sample's output depends on the rest of its batch, or is random even in evaluation mode, so the "
                "module has no kernel. The samples must be on the first axis of the inputs and of the output "
                "(batch_first=True)."
            )
        return batch


def check_finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise WidelimitError(
            f"The module's outputs or gradients hold NaN, or overflow {values.dtype}. Check the inputs and the "
            "weights, or use module.double()."
        )
    return values


def _check_layers(module: nn.Module) -> None:
    for name, layer in module.named_modules():
        place = f"Layer {name!r} ({type(layer).__name__})"
        if isinstance(layer, torch.jit.ScriptModule):
            raise WidelimitError(f"{place} is TorchScript, whose weights cannot be swapped. Use the original module.")
        if any(map(nn.parameter.is_lazy, layer.parameters(recurse=False))):
            raise WidelimitError(f"{place} has no weights yet. Run the module once first.")
        if any(value.is_complex() for value in layer.parameters(recurse=False)):
            raise WidelimitError(f"{place} has complex weights, and only real ones are supported.")
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.running_mean is None:
            raise WidelimitError(f"{place} always uses its batch's statistics. Give it track_running_stats=True.")
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            raise WidelimitError(f"{place} changes its weights whenever it runs. Set its max_norm to None.")


def _chosen(module: nn.Module, parameters: Parameters) -> tuple[str, ...]:
    if parameters is None:
        return tuple(name for name, value in module.named_parameters() if value.requires_grad)
    everything, wanted = list(module.named_parameters(remove_duplicate=False)), set()
    single = isinstance(parameters, str | Tensor | nn.Module) or not isinstance(parameters, Iterable)
    for item in [parameters] if single else parameters:  # type: ignore[union-attr]
        if isinstance(item, str):
            found = {id(value) for name, value in everything if f"{name}.".startswith(f"{item}.")}
        else:
            found = set(map(id, item.parameters() if isinstance(item, nn.Module) else [item]))
        if not found or not found <= {id(value) for _, value in everything}:
            names = ", ".join(name for name, _ in everything[:6])
            raise WidelimitError(f"{item!r:.80} is no parameter or layer of the module. Its names begin: {names}.")
        wanted |= found
    return tuple(name for name, value in module.named_parameters() if id(value) in wanted)


def _arguments(module: nn.Module, x: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple or dict is spread over the arguments of `forward` if it fits them, and is otherwise passed whole."""
    args, kwargs = ((), x) if isinstance(x, dict) else (x if isinstance(x, tuple) else (x,), {})
    try:
        getattr(module, "_forward_signature", inspect.signature(module.forward)).bind(*args, **kwargs)
    except TypeError:
        return (x,), {}
    return args, kwargs


def picked(result: Any, output: Output) -> Tensor:
    if callable(output):
        result = output(result)
    elif output is not None:
        try:
            by_attribute = isinstance(output, str) and not isinstance(result, Mapping)
            result = None if isinstance(result, Tensor) else getattr(result, output) if by_attribute else result[output]  # type: ignore[arg-type]
        except (LookupError, AttributeError, TypeError):
            raise WidelimitError(f"The module's result has no {output!r}: it is {_described(result)}.") from None
        if result is None:
            raise WidelimitError(f"The module's result has no part {output!r}. To slice a tensor, give a function.")
    while isinstance(result, Mapping | tuple | list) and len(result) == 1:
        (result,) = result.values() if isinstance(result, Mapping) else result
    if not (isinstance(result, Tensor) and result.is_floating_point() and result.numel()):
        raise WidelimitError(
            f"The module's result is {_described(result)}, and not one tensor of real numbers. Pick one with output=: "
            "a key, a position or a function."
        )
    return result


def _described(result: Any) -> str:
    if isinstance(result, Mapping):
        return f"a {type(result).__name__} with the keys {', '.join(map(repr, result))}"
    if isinstance(result, Tensor):
        return f"a tensor of {result.dtype} and shape {tuple(result.shape)}"
    return f"a {type(result).__name__}" + (f" of {len(result)} parts" if isinstance(result, tuple | list) else "")


@contextmanager
def _evaluating(module: nn.Module, state: dict[str, Tensor]) -> Iterator[None]:
    """Unlike functional_call, it restores everything, also in a layer that is used twice or caches its weights."""
    with _ONE_CALL_AT_A_TIME:
        own = [*module.named_parameters(), *module.named_buffers()]
        stand_ins = {id(value): state[name] for name, value in own if name in state}
        saved = [(vars(layer), dict(vars(layer))) for layer in module.modules()]
        try:
            for attributes, _ in saved:
                attributes["training"] = False  # not through eval(), in which some layers merge their weights
                for group in ("_parameters", "_buffers"):
                    attributes[group] = {key: stand_ins.get(id(old), old) for key, old in attributes[group].items()}
            with _Substituting(stand_ins):
                yield
        finally:
            for attributes, before in saved:
                attributes.clear()
                attributes.update(before)


class _Substituting(TorchFunctionMode):
    """Reaches the parameters that a module also keeps in a list or a closure."""

    def __init__(self, stand_ins: dict[int, Tensor]) -> None:
        super().__init__()
        self._stand_ins = stand_ins

    def _swapped(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._swapped, value))
        return self._stand_ins.get(id(value), value)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*self._swapped(args), **{key: self._swapped(value) for key, value in (kwargs or {}).items()})
