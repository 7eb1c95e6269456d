"""The calls that use a weight as a matrix. Its gradient is then Σₜ signalₜ ⊗ inputₜ, over the call's positions t."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_CONVOLUTION = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_EMBEDDING = ("input", "weight", "padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse")
_CALLS: dict[Any, tuple[str, tuple[str, ...]]] = {
    functional.linear: ("linear", ("input", "weight", "bias")),
    torch.addmm: ("product", ("bias", "input", "weight")),
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), ("product", ("input", "weight"))),
    **dict.fromkeys((functional.conv1d, functional.conv2d, functional.conv3d), ("convolution", _CONVOLUTION)),
    functional.embedding: ("embedding", _EMBEDDING),
}
# With any other value, the gradient has another form.
_USUAL = {"groups": 1, "alpha": 1, "max_norm": None, "scale_grad_by_freq": False, "out": None}


class Use(NamedTuple):
    kind: str
    arguments: dict[str, Any]

    @classmethod
    def of(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Use | None":
        kind, names = _CALLS.get(func, ("", ()))
        arguments = dict(zip(names, args, strict=False))
        if "weight" not in arguments or not torch.is_grad_enabled():
            return None
        arguments |= kwargs
        usual = all(arguments.get(name, value) == value for name, value in _USUAL.items())
        matrix = kind == "convolution" or arguments["weight"].ndim == 2
        dense = arguments["input"].layout == torch.strided
        return cls(kind, arguments) if usual and matrix and dense else None

    @property
    def weight(self) -> Tensor:
        return self.arguments["weight"]

    @property
    def widths(self) -> tuple[int, int]:
        """The values in one position's input, and in its signal."""
        rows, columns = len(self.weight), math.prod(self.weight.shape[1:])
        return {"product": (rows, columns), "embedding": (1, columns)}.get(self.kind, (columns, rows))

    def inputs(self) -> Tensor:
        """A new (positions, width) tensor. An embedding's holds its tokens, and −1 where it has no gradient."""
        x = self.arguments["input"].detach()
        if self.kind == "convolution":
            x = self._patches(x)
        elif self.kind == "embedding":
            padding = self.arguments.get("padding_idx")
            x = x.long() if padding is None else torch.where(x == padding % len(self.weight), -1, x.long())
        return x.reshape(-1, self.widths[0]).clone()

    def _patches(self, x: Tensor) -> Tensor:
        axes = self.weight.ndim - 2

        def per_axis(name: str, usual: int) -> list[int]:
            value = self.arguments.get(name, usual)
            return [value] * axes if isinstance(value, int) else list(value) * (axes // len(value))

        gaps, padding = per_axis("dilation", 1), self.arguments.get("padding")
        reaches = [gap * (size - 1) for gap, size in zip(gaps, self.weight.shape[2:], strict=True)]
        if isinstance(padding, str):
            totals = reaches if padding == "same" else [0] * axes
        else:
            totals = [2 * zeros for zeros in per_axis("padding", 0)]
        x = functional.pad(x, [side for total in reversed(totals) for side in (total // 2, total - total // 2)])
        for reach, stride, gap in zip(reaches, per_axis("stride", 1), gaps, strict=True):
            x = x.unfold(-axes, reach + 1, stride)[..., ::gap]
        return x.movedim(-2 * axes - 1, -axes - 1)

    def signals(self, gradients: Tensor) -> Tensor:
        """From the gradients of several outputs by the call's result, to (positions, outputs, width)."""
        if self.kind == "convolution":
            gradients = gradients.movedim(1 - self.weight.ndim, -1)
        return gradients.reshape(len(gradients), -1, self.widths[1]).transpose(0, 1)
