"""Any module as a pure function of its weights and its inputs."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias, cast

import torch
from torch import Tensor, nn
from torch.autograd.graph import disable_saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel

from widelimit._util.errors import WidelimitError
from widelimit.empirical.batches import SEVERAL_INPUTS, Batch, ModuleInputs
from widelimit.empirical.snapshot import Snapshot
from widelimit.empirical.working_copy import Args, Kwargs, WorkingCopy

Output: TypeAlias = Callable[[Any], Tensor] | str | int | None
Parameters: TypeAlias = Iterable[str | Tensor | nn.Module] | str | Tensor | nn.Module | None

_NO_CHECKPOINTS = "Gradient checkpointing would run its layers again later, on other weights. Turn it off."
_MOST_INTEGER_INPUTS_TRIED = 4


class ModuleError(WidelimitError):
    """The user's module raised an exception."""


@dataclass(frozen=True, eq=False)
class ModuleFunction:
    module: nn.Module
    snapshot: Snapshot
    state: dict[str, Tensor]  # every parameter and buffer, detached; a shared one appears once
    names: tuple[str, ...]  # the parameters to differentiate by
    output: Output
    working: WorkingCopy | None = None  # it owns `state`, once the function is ready to run
    values_only: bool = False  # no derivative by the weights will be used

    @classmethod
    @torch.inference_mode(False)
    def of(cls, module: object, output: Output, parameters: Parameters, *, lasting: bool = False) -> Self:
        if not isinstance(module, nn.Module):
            hint = " Build one with to_torch(net, input_shape)." if type(module).__module__.startswith("wide") else ""
            raise WidelimitError(f"module must be a torch.nn.Module, not a {type(module).__name__}.{hint}")
        if not (output is None or callable(output) or isinstance(output, str | int)):
            raise WidelimitError(f"output must be a key, a position or a function, not {output!r:.80}.")
        _check_layers(module)
        state = {
            name: value.detach().clone() if lasting else value.detach() for name, value in module.named_parameters()
        }
        state |= {name: value.detach().clone() for name, value in module.named_buffers()}
        return cls(module, Snapshot(module), state, _chosen(module, parameters), output)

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

    def runnable(self) -> Self:
        """On a copy of its tensors, since `forward` may write to them."""
        working = WorkingCopy(self.state, self.snapshot.loose_tensors(), self.snapshot.originals)
        return replace(self, state=working.state, working=working)

    def one_run(self, *, transformed: bool = False) -> AbstractContextManager[None]:
        """It surrounds each call, and the making of any weights for it from `state`."""
        assert self.working
        return self.working.one_run(transformed=transformed)

    def raw(self, weights: Mapping[str, Tensor], args: Args, kwargs: Kwargs) -> object:
        """What the module returns in evaluation mode, with `weights` in place of those of its own."""
        assert self.working
        with self.snapshot.installed({**self.state, **weights}) as stand_ins, self.working.substituting(stand_ins):
            try:
                # The plain form of attention is the only one with batched and forward derivatives.
                with sdpa_kernel(SDPBackend.MATH), disable_saved_tensors_hooks(_NO_CHECKPOINTS):
                    result = self.module(*args, **kwargs)
            except Exception as error:
                raise ModuleError(f"The module, in {self.like.dtype}, fails on these inputs: {error}") from error
            by_weights = self.working.transformed or any(weight.requires_grad for weight in weights.values())
            if by_weights and not self.values_only:
                self._refuse_new_parameters()
            return result

    def _refuse_new_parameters(self) -> None:
        """While the stand-ins are installed, which are plain tensors. No derivative by them would reach a new one."""
        known = set(map(id, self.snapshot.originals.values()))
        for name, value in self.module.named_parameters():
            new = isinstance(value, nn.Parameter) and id(value) not in known
            if new and (name in self.names or (name not in self.state and value.requires_grad)):
                layer = type(self.module.get_submodule(name.rpartition(".")[0])).__name__
                remedy = "Assign to its .data instead" if name in self.state else "Run the module once first"
                raise WidelimitError(f"The module makes a new parameter {name!r} (of {layer}) as it runs. {remedy}.")

    def __call__(self, weights: Mapping[str, Tensor], x: ModuleInputs) -> Tensor:
        return picked(self.raw(weights, *call_arguments(self.module, x)), self.output)

    def values(self, batch: Batch, rows: slice | list[int], ramped: Iterable[str] = ()) -> Tensor:
        """The outputs of some samples. The weights that `ramped` names are replaced by a fixed pattern."""
        with self.one_run():
            return self({name: _ramp(self.state[name]) for name in ramped}, batch.inputs(rows, self.like)).detach()

    def checked(self, name: str, x: ModuleInputs) -> Batch:
        """The inputs, once the module has run on them and treated each sample on its own."""
        batch = self.accepted(Batch.of(name, x))
        # Weights that start at 0 would hide the layers before them.
        blank = [name for name in self.names if not self.state[name].any()]
        first, last, together = (self.values(batch, rows, blank) for rows in ([0], [-1], [0, -1]))
        alone, eps = check_finite(torch.cat([first.flatten(), last.flatten()])), torch.finfo(first.dtype).eps
        tolerance = max(4 * eps, min(4 * eps**0.4, 0.005)) * alone.abs().max().clamp(min=1e-2)
        if alone.numel() != together.numel() or (alone - together.flatten()).abs().max() > tolerance:
            raise WidelimitError(
                "A sample's output depends on the rest of its batch, or is random even in evaluation mode, so the "
                "module has no kernel. The samples must be on the first axis of the inputs and of the output "
                "(batch_first=True)."
            )
        return batch

    def accepted(self, batch: Batch) -> Batch:
        """Integers are tokens to one module, and numbers to another. As few as possible become floats.

        Inputs that require a gradient rule out vmap. So they keep the caller's flags only for a module that asks for
        them, and all get one for a module that fails otherwise, since it takes derivatives by them.
        """
        integers, errors = batch.integers[:_MOST_INTEGER_INPUTS_TRIED], []
        choices = (itertools.combinations(integers, count) for count in range(len(integers) + 1))
        for floats in itertools.chain.from_iterable(choices):
            heeded = batch.differentiable and self._asks_for_gradients(replace(batch, floats=floats))
            for differentiable in (batch.differentiable if heeded else (), tuple(range(len(batch.arrays)))):
                tried = replace(batch, floats=floats, differentiable=differentiable)
                try:
                    self.values(tried, [0])
                    return tried
                except ModuleError as error:
                    errors.append(error)
        if isinstance(batch.form, tuple):
            raise ModuleError(f"{errors[0]} {SEVERAL_INPUTS}") from errors[0]
        raise errors[0]

    def _asks_for_gradients(self, batch: Batch) -> bool:
        assert self.working
        with suppress(ModuleError):
            self.values(batch, [0])
        return self.working.asked_for_gradients


def _ramp(like: Tensor) -> Tensor:
    return torch.arange(like.numel(), device=like.device).sin().div(10).to(like.dtype).view(like.shape)


@contextmanager
def differentiating() -> Iterator[None]:
    """Also inside the caller's no_grad or inference_mode."""
    with torch.inference_mode(False), torch.enable_grad(), without_tf32(torch.cuda.is_initialized()):
        yield


@contextmanager
def without_tf32(on_card: bool) -> Iterator[None]:
    """cuDNN rounds float32 to ten bits by default, and the caller may have allowed the same for products."""
    backends: Any = torch.backends
    name, exact, owners = "allow_tf32", cast(object, False), [backends.cuda.matmul, backends.cudnn]
    if hasattr(backends, "fp32_precision"):  # PyTorch 2.9 and later refuse a mix of the two ways
        name, exact, owners = "fp32_precision", "ieee", [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    before = [(owner, getattr(owner, name)) for owner in owners if on_card]
    try:
        for owner, _ in before:
            setattr(owner, name, exact)
        with torch.autocast("cuda", enabled=False):
            yield
    finally:
        for owner, value in before:
            setattr(owner, name, value)


@contextmanager
def going_backward() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise ModuleError(f"PyTorch cannot differentiate the module: {error}") from error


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


def call_arguments(module: nn.Module, x: ModuleInputs) -> tuple[Args, Kwargs]:
    """A tuple or dict is spread over the arguments of `forward` if it fits them, and is otherwise passed whole."""
    args, kwargs = ((), x) if isinstance(x, dict) else (x if isinstance(x, tuple) else (x,), {})
    signature = getattr(module, "_forward_signature", None) or inspect.signature(module.forward)
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        if len(signature.parameters) == 1 or not kwargs.keys() & signature.parameters.keys():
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


def _described(result: object) -> str:
    if isinstance(result, Mapping):
        return f"a {type(result).__name__} with the keys {', '.join(map(repr, result))}"
    if isinstance(result, Tensor):
        return f"a tensor of {result.dtype} and shape {tuple(result.shape)}"
    return f"a {type(result).__name__}" + (f" of {len(result)} parts" if isinstance(result, tuple | list) else "")
