"""A finite module's tangent kernel, for `gram`, the store and the estimators."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from widelimit._util.checks import Array, one_of, samples, spans
from widelimit._util.memory import Memory
from widelimit._util.progress import Progress, tracked
from widelimit._util.rows import ModuleRows, dense, is_sparse, plain
from widelimit.empirical.batches import Batch, ModuleInputs
from widelimit.empirical.bundle import Bundle
from widelimit.empirical.function import ModuleFunction, Output, Parameters
from widelimit.empirical.identity import description, digest, operations
from widelimit.empirical.matrices import tangent_kernel
from widelimit.kernels.algebra import PublicKernel
from widelimit.kernels.base import BaseKernel

if TYPE_CHECKING:
    from torch import nn

_SAMPLES_PER_DIAGONAL_BLOCK = 64


def is_plain_array(x: object) -> bool:
    """Whether a Gram takes it as it is."""
    return is_sparse(plain(x)) or (isinstance(x, np.ndarray) and 2 <= x.ndim <= 4)


class ModuleKernel(PublicKernel):
    """It holds a user's module, with a snapshot of its weights."""

    _takes_any_inputs = True
    _function: ModuleFunction

    def __deepcopy__(self, memo: object) -> Self:
        return self  # it is frozen, and scikit-learn copies a kernel for every fit

    def _fingerprint_on(self, example: Any) -> str:
        return digest([self.fingerprint, operations(self._function, plain(dense(example, "A module")))])

    def _bundled(self, name: str, x: object) -> ModuleRows:
        return Bundle(Batch.of(name, plain(x)))


class EmpiricalKernel(ModuleKernel):
    """`empirical_ntk` as a kernel, from a snapshot of the weights: training the module further does not change it.

    Args:
        module: Any PyTorch module. It runs in evaluation mode, on its own device, and is not changed.
        reduce: "mean" or "trace", over the module's outputs.
        output: Picks a tensor from what the module returns: a key, a position or a function.
        parameters: Names, parameters or layers to differentiate by. The default is all that require a gradient.

    Examples:
        >>> import torch, widelimit as wl
        >>> wl.EmpiricalKernel(torch.nn.Linear(1, 1))([[2.0]], [[3.0]])  # 2 · 3 from the weight, and 1 from the bias
        array([[7.]])
    """

    def __init__(
        self, module: "nn.Module", *, reduce: str = "mean", output: Output = None, parameters: Parameters = None
    ) -> None:
        self._reduce = one_of("reduce", reduce, ("mean", "trace"))
        self._function = ModuleFunction.of(module, output, parameters, lasting=True).with_parameters()

    def __repr__(self) -> str:
        return f"EmpiricalKernel({type(self._function.module).__name__}, reduce={self._reduce!r})"

    def __call__(
        self, x1: ModuleInputs, x2: ModuleInputs | None = None, *, progress: Progress = None, memory: Memory = None
    ) -> Array:
        """The matrix `k(x1[i], x2[j])`.

        Args:
            x1: n1 samples as the module takes them: an array or a tensor, or a tuple or dict of them.
            x2: n2 such samples. Without them it is k(x1, x1), and one triangle is computed.
            progress: True for a bar, or a function of (done, total).
            memory: The most that the call may allocate, such as `"2GB"`.

        Returns:
            A float64 array of shape (n1, n2).
        """
        x1, x2 = (plain(dense(x, "A module", memory)) for x in (x1, x2))
        return tangent_kernel(self._function, x1, x2, self._reduce, memory, progress)

    def diag(self, x: ModuleInputs, *, progress: Progress = None, memory: Memory = None) -> Array:
        """The entries `k(x[i], x[i])`.

        Args:
            x: n samples as the module takes them.
            progress: True for a bar, or a function of (done, total).
            memory: The most that the call may allocate, such as `"2GB"`.

        Returns:
            A float64 array of shape (n,).
        """
        batch = samples("x", x) if is_sparse(plain(x)) else self._bundled("x", x)
        result = np.empty(len(batch))
        with tracked(progress, len(batch)) as advance:
            for rows in spans(len(batch), _SAMPLES_PER_DIAGONAL_BLOCK):
                result[rows] = self(plain(batch[rows]), memory=memory).diagonal()
                advance(rows.stop - rows.start)
        return result

    @property
    def precision(self) -> float:
        """The rounding error of an entry, as a share of the largest entry. It follows the module's dtype."""
        return self._function.precision

    @property
    def fingerprint(self) -> str:
        """Identifies the weights, and the code and settings of the layers."""
        return digest([self._reduce, description(self._function)])

    def _as_arrays(self, x1: Any, x2: Any) -> tuple[BaseKernel, Any, Any]:
        """A Gram takes plain arrays. For other inputs it gets their row numbers, and a kernel that looks them up."""
        if all(x is None or is_plain_array(x) for x in (x1, x2)):
            return self, x1, x2
        first, second = Batch.of("x1", plain(x1)), None if x2 is None or x2 is x1 else Batch.of("x2", plain(x2))
        columns = None if second is None else len(first) + np.arange(len(second))[:, None]
        return _ByRow(self, first.copy(), second and second.copy()), np.arange(len(first))[:, None], columns


@dataclass(frozen=True)
class _ByRow(BaseKernel):
    kernel: EmpiricalKernel
    first: Batch
    second: Batch | None  # its rows are numbered after those of the first

    @property
    def precision(self) -> float:
        return self.kernel.precision

    @property
    def fingerprint(self) -> str:
        inputs = [(batch.form, batch.arrays) for batch in (self.first, self.second) if batch]
        flags = self.second.differentiable if self.second else ()  # those of the first show in its operations
        return digest([self.kernel._fingerprint_on(self.first.part([0])), inputs, *flags])

    def _samples(self, numbers: Array) -> Any:
        if self.second and numbers[0, 0] >= len(self.first):
            return self.second.part((numbers[:, 0] - len(self.first)).tolist())
        return self.first.part(numbers[:, 0].tolist())

    def _compute_matrix(self, x1: Array, x2: Array | None, progress: Progress, memory: int) -> Array:
        return self.kernel._matrix(self._samples(x1), None if x2 is None else self._samples(x2), progress, memory)

    def _compute_diagonal(self, x: Array, progress: Progress, memory: int) -> Array:
        return self.kernel._diagonal(self._samples(x), progress, memory)
