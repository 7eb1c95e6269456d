"""The NTK of a module times a vector: one backward and one forward derivative, and no matrix."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from widelimit._util.checks import Array, real_array, spans
from widelimit._util.errors import WidelimitError
from widelimit._util.memory import Memory, require
from widelimit.empirical.batches import Batch, ModuleInputs
from widelimit.empirical.derivatives import Weights, backward_derivatives, forward_derivatives, forward_mode
from widelimit.empirical.function import (
    ModuleFunction,
    Output,
    Parameters,
    check_finite,
    differentiating,
    going_backward,
)
from widelimit.empirical.jacobians import NotVectorizableError
from widelimit.empirical.matrices import LARGEST_FORWARD_PASS, allowed_bytes, surveyed, vectorized_if_possible

_COPIES_OF_THE_WEIGHTS = 4  # the working copy, a pass's gradient, their sum, and its tangent


def ntk_product(
    module: nn.Module,
    x1: ModuleInputs,
    x2: ModuleInputs | None,
    v: ArrayLike | Tensor,
    *,
    output: Output = None,
    parameters: Parameters = None,
    memory: Memory = None,
) -> Array:
    """The empirical NTK of `x1` and `x2` times `v`, in time that grows as n1 + n2.

    Args:
        module: Any PyTorch module. It runs in evaluation mode, on its own device, and is not changed.
        x1: n1 samples as the module takes them: an array or a tensor, or a tuple or dict of them.
        x2: n2 such samples, or None for `x1`.
        v: Shaped like the outputs at `x2`, it is multiplied by the full kernel. With the shape (n2,) it gives
            `empirical_ntk(module, x1, x2) @ v`, at the cost of one product for each output.
        output: Picks a tensor from what the module returns: a key, a position or a function.
        parameters: Names, parameters or layers to differentiate by. The default is all that require a gradient.
        memory: The most that the call may allocate, such as `"2GB"`.

    Returns:
        A float64 array shaped like `v`, with n1 rows.

    Examples:
        >>> import torch, widelimit as wl
        >>> wl.ntk_product(torch.nn.Linear(1, 1, bias=False), [[2.0], [3.0]], None, [1.0, 1.0])  # x (2 + 3)
        array([10., 15.])
    """
    function = ModuleFunction.of(module, output, parameters).with_parameters()
    vector = real_array("v", v.detach().cpu().double() if isinstance(v, Tensor) else v)
    with differentiating():
        function = function.runnable()
        batches = [function.checked("x1", x1), *([] if x2 is None else [function.checked("x2", x2)])]
        first, second = batches[0], batches[-1]

        def attempt(*, vectorized: bool) -> Array:
            survey = surveyed(function, batches, vectorized=vectorized, stacklevel=5)
            count, outputs = len(second), survey.outputs
            if len(vector) != count or (vector.ndim > 1 and math.prod(vector.shape[1:]) != outputs):
                raise WidelimitError(
                    f"v must have one number for each sample of x2, or one for each of their outputs: shape ({count},) "
                    f"or ({count}, {outputs}), not {vector.shape}."
                )
            each, allowed = 4 * survey.forward_bytes + 6 * survey.largest_bytes, allowed_bytes(function, memory)
            taken = _COPIES_OF_THE_WEIGHTS * sum(value.nbytes for value in function.state.values())
            taken += 16 * (len(first) + count) * outputs + survey.fixed_bytes
            require(taken + each, allowed, "This product", "Allow more memory, or use fewer parameters.")
            passes = _Passes(function, max(1, min(allowed - taken, LARGEST_FORWARD_PASS) // each), vectorized)
            if vector.ndim > 1:
                return passes.product(first, second, vector.reshape(count, -1)).reshape(-1, *vector.shape[1:])
            total = np.zeros(len(first))
            for at in range(outputs):
                total += passes.product(first, second, np.outer(vector, np.arange(outputs) == at))[:, at]
            return total / outputs

        return vectorized_if_possible(attempt, batches)


@dataclass(frozen=True)
class _Passes:
    """As in `empirical_ntk`, the module sees each sample as a batch of one."""

    function: ModuleFunction
    size: int
    vectorized: bool

    def product(self, first: Batch, second: Batch, v: Array) -> Array:
        scale = np.abs(v).max() or 1  # the module's dtype may not hold v
        try:
            with forward_mode(self.function.module):
                step = self._pulled(second, v / scale)
                return scale * np.concatenate([self._pushed(first, rows, step) for rows in self._spans(first)])
        except Exception as error:
            if self.vectorized:
                raise NotVectorizableError from error
            raise

    def _spans(self, batch: Batch) -> Iterator[slice]:
        return spans(len(batch), self.size if self.vectorized else 1)

    def _outputs(self, batch: Batch, rows: slice, weights: Weights) -> Tensor:
        def one(sample: list[Tensor]) -> Tensor:
            return self.function(weights, batch.filled(sample)).flatten()

        tensors = batch.tensors(rows, self.function.like)
        return torch.func.vmap(one)([part[:, None] for part in tensors]) if self.vectorized else one(tensors)[None]

    def _pulled(self, batch: Batch, v: Array) -> Weights:
        """Jᵀ v."""
        function = self.function
        total = {name: torch.zeros_like(function.state[name]) for name in function.names}
        for rows in self._spans(batch):
            with function.one_run(transformed=self.vectorized), going_backward():
                weights = {name: function.state[name].detach().requires_grad_() for name in total}
                values = self._outputs(batch, rows, weights)
                if values.requires_grad:
                    signal = torch.tensor(v[rows]).to(values)
                    parts = torch.autograd.grad(values, list(weights.values()), signal, materialize_grads=True)
                    for name, part in zip(total, parts, strict=True):
                        total[name] += part
        return total

    def _pushed(self, batch: Batch, rows: slice, step: Weights) -> Array:
        """J · step."""
        derivatives = forward_derivatives if self.vectorized else backward_derivatives
        with self.function.one_run(transformed=self.vectorized):
            change = derivatives(partial(self._outputs, batch, rows), self.function.state, step)[1]
        return check_finite(change.detach()).cpu().double().numpy()
