"""Reading activations, normalization and dropout. The first two need Gaussian input."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from widelimit.empirical.reading.calls import Call, Reader, rounded
from widelimit.empirical.reading.flows import Flow, joined
from widelimit.empirical.reading.values import Value
from widelimit.empirical.reading.weights import BLANK_BIAS
from widelimit.networks.activations import Abs, Activation, Cos, Erf, Gelu, LeakyRelu, Relu, Sin, Tanh
from widelimit.networks.containers import Concat, Sum
from widelimit.networks.exponentials import Exp
from widelimit.networks.layers import Dropout, Layer, LayerNorm
from widelimit.networks.pools import AvgPool, GlobalAvgPool, GlobalSumPool, Resize, Select, SumPool
from widelimit.networks.powers import Monomial, Polynomial, RectifiedMonomial, Sign
from widelimit.networks.smooth import Elu, Sigmoid, Silu, Softplus

_LINEAR = (AvgPool, SumPool, GlobalAvgPool, GlobalSumPool, Resize, Select, Polynomial)  # the last is a factor
_LARGEST_EPSILON = 1e-4


def bent(call: Call, flow: Flow, layer: Activation | LayerNorm) -> Flow:
    origin, later = flow, list[Layer]()
    while origin.before and isinstance(origin.layer, _LINEAR):
        origin, later = origin.before, [origin.layer, *later]
    blank = getattr(origin.layer, "w_std", None) == 0 and getattr(origin.layer, "b_std", 0) <= BLANK_BIAS
    if blank and (isinstance(layer, LayerNorm) or layer._kinked or layer._jumps):
        call.change("gets only zeros from a layer that starts at 0, and has no derivative there", "it is left out")
        return flow
    if flow.gaussian:
        return flow.then(layer)
    if flow.before and flow.layer == Relu() and isinstance(layer, Monomial):
        return flow.before.then(RectifiedMonomial(layer.degree))
    if origin.layer == layer == Relu():  # not exact, since a sign between them is not known
        call.change("needs Gaussian input, but follows another Relu", "it is left out")
        return flow
    if origin.how is Concat:
        if isinstance(layer, LayerNorm):
            call.change("normalizes a concatenation of unequal branches", "each branch is normalized alone")
        return joined(Concat, (bent(call, part.then(*later), layer) for part in origin.parts))
    if flow.before and isinstance(flow.layer, Dropout) and isinstance(layer, Activation) and layer._homogeneous:
        return bent(call, flow.before, layer).then(flow.layer)
    if origin.how is Sum:
        call.change(
            "needs Gaussian input, but follows a sum with a shortcut or branch that is not",
            "that gets a fresh 1×1 convolution or Dense",
        )
        parts = (part if part.gaussian else call.refreshed(part) for part in origin.parts)
        mended = call.record.gaussian_sums
        return mended.setdefault(flow, mended.setdefault(origin, joined(Sum, parts)).then(*later)).then(layer)
    problem = f"needs Gaussian input, but follows {type(origin.layer).__name__ if origin.before else 'the input'}"
    if isinstance(layer, LayerNorm):
        call.change(problem, "it is left out")
        return flow
    call.change(problem, "a fresh 1×1 convolution or Dense comes before it")
    return call.record.gaussian_copies.setdefault(flow, call.refreshed(flow)).then(layer)


def size_of(call: Call, factors: Tensor) -> float:
    if factors.min() == factors.max():
        return factors.max().item()
    call.change("has factors that differ between channels or positions", "all have their root mean square")
    return rounded(factors.double().square().mean().sqrt().item())


def _activation(layer: Activation, is_exact: Callable[..., bool] = lambda *_: True) -> Reader:
    def read(call: Call, x: Value, *settings: object) -> Value:
        if not is_exact(*settings):
            call.change("is an activation that widelimit lacks", f"it becomes {layer}")
        return x.on(bent(call, x.flow, layer))

    return read


def _like(layer: Activation) -> Reader:
    return _activation(layer, lambda *_: False)


def _stretched(call: Call, x: Value, layer: Activation, rate: float) -> Value:
    """σ(rate · z) / rate."""
    if rate <= 0:
        call.refuse("has a setting that is not above 0, which no activation has.")
    return x.on(bent(call, x.flow.scaled(rate), layer).scaled(1 / rate))


def _softplus(call: Call, x: Value, beta: float, threshold: float) -> Value:
    if threshold < 20:  # beyond that, it differs from z by 2e-9
        call.change("has a low threshold", "it has none")
    return _stretched(call, x, Softplus(), beta)


def _leaky(call: Call, x: Value, slope: float) -> Value:
    return x.on(bent(call, x.flow, LeakyRelu(slope)))


def _learned_slopes(call: Call, x: Value, slopes: Tensor) -> Value:
    if slopes.min() != slopes.max():
        call.change("has slopes that differ", "all have their mean")
    return _leaky(call, x, rounded(slopes.mean().item()))


def _random_slopes(call: Call, x: Value, low: float, high: float, training: bool, _: object) -> Value:
    if training:
        call.change("draws its slopes at random", "all have their mean")
    return _leaky(call, x, (low + high) / 2)


def _clamp(call: Call, x: Value, low: object = None, high: object = None) -> object:
    rectifies = isinstance(low, int | float) and low == 0
    return _activation(Relu() if rectifies else Tanh(), lambda: rectifies and high is None)(call, x)


def _power(call: Call, x: Value, degree: object = 2) -> Value:
    if not (isinstance(degree, int | float) and degree >= 1 and degree == int(degree)):
        call.refuse("is a power whose exponent is not a whole number above 0, which no layer is.")
    return x if degree == 1 else x.on(bent(call, x.flow, Monomial(int(degree))))


def _layer_norm(call: Call, x: Value, shape: list[int], gain: Any, bias: Any, epsilon: float | None, *_: bool) -> Value:
    if not x.has_channels_on(*range(-len(shape), 0)):
        call.change("does not normalize over just the channels of each position", "it does")
    return _normalized(call, x, gain, bias, epsilon)


def _rms_norm(call: Call, x: Value, shape: list[int], gain: Any, epsilon: float | None) -> Value:
    """The mean over infinitely many Gaussian channels is 0 anyway."""
    return _layer_norm(call, x, shape, gain, None, epsilon)


def _group_norm(call: Call, x: Value, groups: int, gain: Any, bias: Any, epsilon: float, _: bool) -> Value:
    if groups > 1 or not x.has_channels_on(*range(1, x.places.ndim)):
        return _other_norm(call, x, gain, bias)
    return _normalized(call, x, gain, bias, epsilon)


def _normalized(call: Call, x: Value, gain: Any, bias: Any, epsilon: float | None) -> Value:
    if bias is not None and bias.any():
        call.change("has a bias other than 0", "that is left out")
    if (epsilon or 0) > _LARGEST_EPSILON:
        call.change("has a large eps", "that is 0")
    return x.on(bent(call, x.flow, LayerNorm()).scaled(1 if gain is None else size_of(call, gain)))


def _other_norm(call: Call, x: Value, gain: Any, bias: Any, *_: object) -> Value:
    call.change("normalizes over the batch, the positions or groups, which no layer does", "it becomes LayerNorm()")
    return _normalized(call, x, gain, bias, None)


def _dropout(call: Call, x: Value, share: float, training: bool) -> Value:
    if not (training and share):
        return x
    if "alpha" in call.name or ("feature" in call.name and x.places.shape[2:].numel() > 1):
        call.change("drops in another way than Dropout does", "it becomes a Dropout")
    return x.on(x.flow.then(Dropout(share)))


def _left_out(problem: str) -> Reader:
    def read(call: Call, x: Value, *_: object) -> Value:
        call.change(problem, "it is left out")
        return x

    return read


_PLAIN = {"relu": Relu, "tanh": Tanh, "sigmoid": Sigmoid, "silu": Silu, "erf": Erf, "sin": Sin, "cos": Cos, "abs": Abs}
READERS: dict[str, Reader] = {
    **{name: _activation(kind()) for name, kind in (_PLAIN | {"exp": Exp, "sign": Sign, "sgn": Sign}).items()},
    "gelu": _activation(Gelu(), lambda approximation: approximation == "none"),
    **{"softplus": _softplus, "celu": lambda call, x, alpha: _stretched(call, x, Elu(), 1 / alpha)},
    "elu": _activation(Elu(), lambda *scales: set(scales) == {1}),
    "log_sigmoid": _activation(Softplus()),  # but for two signs
    **{"relu6": _like(Relu()), "selu": _like(Elu()), "mish": _like(Silu()), "hardswish": _like(Silu())},
    **{"hardsigmoid": _like(Sigmoid()), "threshold": _like(Relu())},
    **{"leaky_relu": _leaky, "prelu": _learned_slopes, "rrelu": _random_slopes},
    **dict.fromkeys(("clamp", "clip", "clamp_min", "hardtanh"), _clamp),
    **dict.fromkeys(("pow", "square"), _power),
    **{"layer_norm": _layer_norm, "rms_norm": _rms_norm, "group_norm": _group_norm},
    **dict.fromkeys(("batch_norm", "instance_norm"), _other_norm),
    **dict.fromkeys(("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"), _dropout),
    **dict.fromkeys(("softmax", "log_softmax"), _left_out("is a softmax, which has no infinite-width limit")),
    "detach": _left_out("stops the gradients, which a network's NTK cannot do"),
}
