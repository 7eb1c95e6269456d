"""Columns from the gradients of a user's module."""

import math
from functools import partial
from typing import Any

import numpy as np

from widelimit._util.checks import Array, spans, whole_number
from widelimit._util.lazy import lazy_property
from widelimit._util.memory import require
from widelimit._util.pytorch import nn, torch
from widelimit._util.rows import ModuleRows, dense, is_dataset
from widelimit.empirical.batches import Batch
from widelimit.empirical.datasets import Items
from widelimit.empirical.function import ModuleFunction, Output, Parameters, check_finite, differentiating
from widelimit.empirical.identity import description, digest, operations
from widelimit.empirical.jacobians import Differentiator, Jacobians
from widelimit.empirical.kernel import ModuleKernel, is_plain_array
from widelimit.empirical.matrices import allowed_bytes, surveyed, vectorized_if_possible
from widelimit.empirical.projection import Projection
from widelimit.empirical.sample_parts import Parts
from widelimit.empirical.survey import same_outputs
from widelimit.features.base import FeatureKernel
from widelimit.kernels.base import FLOAT32_PRECISION, BaseKernel

_OUTPUTS_AT_ONCE = (16, 4, 1)
_LARGEST_PASS = 800_000_000


class GradientFeatures(ModuleKernel, FeatureKernel):
    """Each sample's gradient, projected at random, so that the inner product estimates `empirical_ntk(module)`.

    The error of an entry is about √(k(x, x) k(x', x') / n_features). The time grows with the samples, and not with
    their pairs, and each of the module's outputs costs a backward pass. The weights are a snapshot.

    Args:
        module: Any PyTorch module. It runs in evaluation mode, on its own device.
        n_features: The number of columns.
        output: Picks a tensor from what the module returns: a key, a position or a function.
        parameters: Names, parameters or layers to differentiate by. The default is all that require a gradient.
        seed: Of the projection.

    Samples are arrays or tensors, tuples or dicts of them, a Dataset or a DataLoader. `transform` gives an array of
    shape (samples, n_features).

    Examples:
        >>> import torch, widelimit as wl
        >>> features = wl.GradientFeatures(torch.nn.Linear(1, 1), 256)
        >>> features.transform([[2.0], [3.0]]).shape
        (2, 256)
        >>> features([[2.0]], [[3.0]]).round(4)
        array([[7.]])
    """

    _most_rows = 4096  # each call surveys the module and records a pass anew

    def __init__(
        self, module: nn.Module, n_features: int, *, output: Output = None, parameters: Parameters = None, seed: int = 0
    ) -> None:
        self._n_features = whole_number("n_features", n_features)
        self._seed = whole_number("seed", seed, minimum=0)
        self._function = ModuleFunction.of(module, output, parameters, lasting=True).with_parameters()
        self._outputs = 0  # of the samples so far; the columns of samples with other numbers would not match

    @property
    def n_features(self) -> int:
        """The number of columns."""
        return self._n_features

    @property
    def seed(self) -> int:
        """That of the projection."""
        return self._seed

    def __repr__(self) -> str:
        return f"GradientFeatures({type(self._function.module).__name__}, {self.n_features}, seed={self.seed})"

    @property
    def precision(self) -> float:
        """The rounding error of an entry, as a share of the largest entry. It follows the module's dtype."""
        return max(self._function.precision, FLOAT32_PRECISION)

    @lazy_property
    def fingerprint(self) -> str:  # type: ignore[override]
        """Identifies the projection, the weights, and the code and settings of the layers."""
        return digest(["gradient features", self.n_features, self.seed, description(self._function)])

    def _fingerprint_on(self, example: Array) -> str:
        ((_, inputs),) = self._bundled("x", example).groups()
        return digest([self.fingerprint, repr(Batch.of("x", inputs).outline), operations(self._function, inputs)])

    def _bundled(self, name: str, x: object) -> ModuleRows:
        if is_dataset(x):
            return Items.of(name, x, Parts.of(self._function.module).inputs)
        return x if isinstance(x, ModuleRows) else super()._bundled(name, dense(x, "A module"))

    def _as_arrays(self, x1: Any, x2: Any) -> tuple[BaseKernel, Any, Any]:
        """Arrays stay as they are, so that a store finds their features again whatever they are paired with."""
        given = [x for x in (x1, x2) if x is not None]
        if all(map(is_plain_array, given)) and x1.shape[1:] == given[-1].shape[1:]:
            return self, x1, x2
        if x2 is None or x2 is x1:
            return self, self._bundled("x", x1), None
        return self, self._bundled("x1", x1), self._bundled("x2", x2)

    def _check_samples(self, name: str, x: Array) -> None:
        pass  # only the module can judge them

    def _column_blocks(self, input_shape: tuple[int, ...]) -> list[slice]:
        return [slice(0, self.n_features)]

    def _columns(self, x: Array, block: slice, memory: int) -> Array:
        result = np.empty((len(x), self.n_features), np.float32)
        with differentiating():
            function = self._function.runnable()
            for rows, inputs in self._bundled("x", x).groups():
                batch = function.checked("x", inputs)
                result[rows] = vectorized_if_possible(partial(self._projected, function, batch, memory), [batch])
        return result

    def _projected(self, function: ModuleFunction, batch: Batch, memory: int, *, vectorized: bool) -> Array:
        survey = surveyed(function, [batch], vectorized=vectorized, stacklevel=2)
        self._outputs = same_outputs(self._outputs, survey.outputs)
        factored = tuple(name for name in function.names if name in survey.used - survey.irregular)
        differentiator = Differentiator(function, survey, factored, vectorized)
        projection = Projection(differentiator, self.n_features, self.seed)
        allowed = memory if function.like.is_cpu else allowed_bytes(function, None)
        room = allowed - survey.fixed_bytes
        for most in _OUTPUTS_AT_ONCE:
            width = min(most, survey.outputs)
            each = differentiator.working_bytes(width) + projection.working_bytes(width)
            if room >= each:
                break
        remedy = "Allow more memory, or use smaller samples or fewer parameters."
        require(survey.fixed_bytes + each, allowed, "The gradient of one sample", remedy)
        # A power of two divides most blocks of samples, and a short last pass could not be replayed.
        per_pass, in_pairs = 1 << (min(room // 2, _LARGEST_PASS) // each // 2).bit_length(), room >= 2 * each
        total = torch.zeros(len(batch), self.n_features, dtype=torch.float32, device="cpu")

        def write(outputs: slice, at: slice, found: Jacobians) -> None:
            total[at] += projection(found, at.stop - at.start, outputs).cpu()

        for outputs in spans(survey.outputs, width):
            differentiator.each_pass(batch, slice(0, len(batch)), outputs, per_pass, in_pairs, partial(write, outputs))
        return check_finite(total.div_(math.sqrt(survey.outputs))).numpy()
