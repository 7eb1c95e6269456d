"""The training samples that a kernel model keeps, and the way from them to its `TrainingSet`."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widelimit._util.checks import Array
from widelimit._util.errors import WidelimitError
from widelimit._util.memory import budget
from widelimit._util.progress import Progress
from widelimit._util.rows import is_dataset, plain
from widelimit.cluster.connection import cluster_of
from widelimit.data.preprocessing import ZCA
from widelimit.data.validation import requires_grad
from widelimit.estimators.new_samples import new_samples, restored
from widelimit.estimators.regression import Regression
from widelimit.estimators.settings import EstimatorWithParts
from widelimit.estimators.training_set import TrainingSet
from widelimit.kernels.augmentation import Augmentation
from widelimit.kernels.base import takes_any_inputs
from widelimit.kernels.users import as_kernel
from widelimit.matrices.base import Gram
from widelimit.matrices.fitting import fitted_kernel, fitted_step, is_fitted
from widelimit.matrices.samples import Samples, Step
from widelimit.matrices.store import store_root

_MOST_CHANNELS = 4


def _copied_bytes(x: Array, memory: int) -> int:
    """A copy protects the model from later changes to X, but is not worth most of a small budget."""
    return x.nbytes if 4 * x.nbytes <= memory else 0


class KeptSamples(EstimatorWithParts):
    input_shape_: tuple[Any, ...]  # with None where sizes differ, and empty for a module's several inputs
    kernel_: Any  # as the user gave it, or "precomputed"
    preprocess_: Step | None
    flips_: str
    augment_: int
    x_train_: Array
    borrowed_hash_: str | None  # of the samples, if they are the user's own array
    support_: Array  # the samples whose weight is not 0
    weights_: Array
    centred_: bool
    features_: Array | None
    solved_rows_: Array | None  # those of `x_train_` that `dual_coef_` is for, if only the members have all

    @property
    def _augments(self) -> tuple[bool, int]:
        """The settings `flips` and `augment`."""
        return False, 0

    @property
    def _augmentation(self) -> Augmentation:
        return Augmentation(self.flips_, self.augment_)

    def _matching(self, X: ArrayLike) -> Array:
        read_by_kernel = is_dataset(X) and takes_any_inputs(self.kernel_) and self.preprocess_ is None
        x = new_samples(self, X) if self.input_shape_ and not read_by_kernel else None
        return self.kernel_._bundled("X", X) if x is None or self._keeps_gradient_flag(X) else x

    def _keeps_gradient_flag(self, X: object) -> bool:
        """A module may act on whether its input requires a gradient, so it gets such a tensor as it is."""
        untouched = self.preprocess is None and not any(self._augments)
        return requires_grad(X) and takes_any_inputs(self.kernel) and untouched

    def _keep_samples(self, x: Array) -> TrainingSet:
        """Fit the preprocessing and the kernel to them too."""
        kernel, flips, allowed = as_kernel(self.kernel_), Augmentation.asked(*self._augments, x), budget(self.memory)
        cluster_of(self.client, self.memory)  # a wrong address should not wait for the preprocessing
        if not self.input_shape_ and self.preprocess is not None:
            raise WidelimitError("preprocess takes one array, and X holds a module's several inputs. Leave it out.")
        if flips.views > 1 and kernel._takes_any_inputs and x.shape[1] <= _MOST_CHANNELS < x.shape[-1]:
            raise WidelimitError(
                f"flips and augment need images with their channels last, and these have shape {x.shape[1:]}. Move the "
                "channels back inside the module, or add the mirror images to X yourself."
            )
        if self.preprocess is None:
            kernel._check_samples("X", x)
        borrowed = not _copied_bytes(x, allowed) and len(self.support_) == len(x)
        kept = Samples(x if borrowed else x[self.support_])
        self.x_train_, self.borrowed_hash_ = plain(kept.raw), kept.hash if borrowed else None

        root = None if self.store is None else store_root(self.store)
        learns = self.preprocess is not None and not is_fitted(self.preprocess)
        seen = Samples(flips.all_views(kept.raw)) if learns and flips.views > 1 else kept
        self.preprocess_ = fitted_step(self.preprocess, seen, root, allowed)
        if learns and isinstance(self.preprocess_, ZCA):
            self.preprocess_._warn_if_unsteady(len(seen))
        kept = kept.through(self.preprocess_)
        if self.preprocess is not None:
            kernel._check_samples("the preprocessed X", kept.for_checks)
        kernel = fitted_kernel(kernel, kept, root, allowed)
        flips = flips.folded_if_possible(kernel, kept.raw, kept.transform)
        self.kernel_, self.flips_, self.augment_ = kernel._given, flips.mode, flips.copies
        return self._training_set(kept, seen.through(kept.step) if learns and flips.rows > 1 else None)

    @property
    def _solved_weights(self) -> Array:
        return self.weights_ if self.solved_rows_ is None else self.weights_[self.solved_rows_]

    def _restored_samples(self) -> Samples:
        """`x_train_` as the fit had it."""
        x = self.x_train_
        kept = Samples(self._matching(x) if not self.input_shape_ else restored(x))
        if self.borrowed_hash_ and self.borrowed_hash_ != kept.hash:
            raise WidelimitError("X was too large to copy within `memory`, and has changed since the fit. Fit again.")
        if self.store is None:
            return kept.through(self.preprocess_)
        return kept.through(fitted_step(self.preprocess_, kept, store_root(self.store), budget(self.memory)))

    def _training_set(self, kept: Samples | None = None, solved: Samples | None = None, taken: int = 0) -> TrainingSet:
        """A fit passes the samples that it has already hashed. The caller has `taken` some bytes of the memory."""
        kept, kernel, flips = kept or self._restored_samples(), as_kernel(self.kernel_), self._augmentation
        if self.solved_rows_ is not None:
            solved = Samples(kept.raw[self.solved_rows_], kept.step)
        solved = solved or (kept if flips.rows == 1 else Samples(flips.samples(kept.raw), kept.step))
        allowed = budget(self.memory)
        left = allowed - taken - _copied_bytes(kept.raw, allowed) - (solved is not kept) * solved.raw.nbytes
        root, cluster = None if self.store is None else store_root(self.store), cluster_of(self.client, self.memory)
        return TrainingSet(kernel, kept, flips.kernel(kernel), solved, root, cluster, left, self.features_)

    def _regression(self, gram: Gram, progress: Progress) -> Regression:
        precision = 0 if isinstance(self.kernel_, str) else as_kernel(self.kernel_).precision
        weights = np.resize(self._solved_weights, gram.shape[0])
        return Regression(gram.compute(progress=progress), weights, precision, centred=self.centred_)
