"""The maths namespace in PyTorch. Every operation keeps a finite and correct gradient at its edge cases."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.pytorch import Tensor, functional, torch
from widelimit.networks.maths import PARALLEL_GAP, Maths, Summary, Term


def _sign(x: Tensor) -> Tensor:
    return 1 - 2 * x.signbit()


class _InNumpy(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, function: Callable[..., Array], gradient: object, *terms: Tensor) -> Tensor:
        context.gradient = gradient
        context.save_for_backward(*terms)
        return torch.from_numpy(function(*map(TORCH.rounded, terms))).to(terms[0])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        terms = context.saved_tensors
        with np.errstate(all="ignore"):
            slopes = [torch.from_numpy(one).to(outer) for one in context.gradient(*map(TORCH.rounded, terms))]
        return None, None, *((outer * slope).sum_to_size(term.shape) for slope, term in zip(slopes, terms, strict=True))


class TorchMaths(Maths):
    exp = staticmethod(torch.exp)
    expm1 = staticmethod(torch.expm1)
    sin = staticmethod(torch.sin)
    cos = staticmethod(torch.cos)
    tanh = staticmethod(torch.tanh)
    erf = staticmethod(torch.erf)
    sign = staticmethod(torch.sign)
    log = staticmethod(torch.log)
    log1p = staticmethod(torch.log1p)
    sigmoid = staticmethod(torch.sigmoid)
    leaky_relu = staticmethod(functional.leaky_relu)
    einsum = staticmethod(torch.einsum)
    zeros_like = staticmethod(torch.zeros_like)

    # PyTorch's own abs and copysign have slope 0 at 0. A smooth formula built from them would lose its gradient at
    # orthogonal inputs.
    def abs(self, x: Tensor) -> Tensor:
        return x * _sign(x)

    def copysign(self, size: Tensor, sign: Tensor) -> Tensor:
        return self.abs(size) * _sign(sign)

    def rounded(self, x: Tensor) -> Array:
        return x.detach().cpu().numpy()

    def like(self, values: Array, other: Tensor) -> Tensor:
        return torch.tensor(values, dtype=other.dtype, device=other.device)

    def maximum(self, x: Tensor, y: Term) -> Tensor:
        return x.clamp(min=y)

    def minimum(self, x: Tensor, y: Term) -> Tensor:
        return torch.where(x >= y, y, x)  # at a tie the slope goes to `maximum`, so the two add up to x + y

    def softplus(self, x: Tensor) -> Tensor:
        return -functional.logsigmoid(-x)  # PyTorch's own is off by 2e-9

    def in_numpy(self, function: Callable[..., Array], gradient: Callable[..., Sequence[Array]], *terms: Term) -> Term:
        return _InNumpy.apply(function, gradient, *terms)

    def cosine(self, cov: Tensor, inverse1: Tensor, inverse2: Tensor) -> Tensor:
        cosine = cov * inverse1 * inverse2
        return torch.where(cosine.abs() > 1 - PARALLEL_GAP, cosine.sign(), cosine)

    # Each `where` guards the argument too, since the gradient of the branch not taken would be 0 · ∞.
    def sqrt(self, x: Tensor) -> Tensor:
        return torch.where(x == 0, 0, torch.where(x == 0, 1, x).sqrt())

    def reciprocal(self, x: Tensor) -> Tensor:
        return 1 / torch.where(x == 0, math.inf, x)

    def arcsin(self, x: Tensor) -> Tensor:
        edge = x.abs() >= 1
        return torch.where(edge, x.sign() * (math.pi / 2), torch.where(edge, 0, x).arcsin())

    def arc_cosine(self, cov: Tensor, first: Summary, second: Summary) -> tuple[Tensor, Tensor]:
        (norm1, inverse1), (norm2, inverse2) = first, second
        cosine = cov * inverse1 * inverse2
        # At parallel inputs the angle is the tip of a cone. It counts as constant there: the mean of its slopes.
        parallel = cosine.abs() > 1 - PARALLEL_GAP
        inside = torch.where(parallel, 0, cosine)
        sine = torch.where(parallel, 0, ((1 - inside) * (1 + inside)).sqrt())
        rest = torch.where(parallel, cosine > 0, (-inside).arccos() / math.pi)
        return norm1 * norm2 * sine / math.pi + rest * cov, rest

    def root_mean_square(self, x: Tensor) -> Tensor:
        return self.sqrt((x * x).mean(-1)[..., None])

    def window_means(self, x: Tensor, size: int | tuple[int, ...], stride: int | tuple[int, ...]) -> Tensor:
        pool = functional.avg_pool1d if x.ndim == 3 else functional.avg_pool2d
        return pool(x.movedim(-1, 1), size, stride).movedim(1, -1)

    def pad(self, x: Tensor, axes: Sequence[int], before: int, after: int, circular: bool) -> Tensor:
        if not circular:
            widths = [(before, after) if axis in axes else (0, 0) for axis in reversed(range(x.ndim))]
            return functional.pad(x, [width for pair in widths for width in pair])
        for axis in axes:  # PyTorch's circular padding cannot wrap around twice
            x = x.index_select(axis, torch.arange(-before, x.shape[axis] + after, device=x.device) % x.shape[axis])
        return x


TORCH = TorchMaths()
