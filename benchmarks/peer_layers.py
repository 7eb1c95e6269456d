"""Neural Tangents' own layers for widelimit's network JSON. It runs in the peer's environment."""

import math
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from neural_tangents import stax

Json: TypeAlias = dict[str, Any]
Shape: TypeAlias = tuple[int, ...]  # of a batch

JOINS = {"Sum": stax.FanInSum, "Concat": stax.FanInConcat, "Product": stax.FanInProd}
INTEGRATED = {"Tanh": jnp.tanh, "Sigmoid": jax.nn.sigmoid, "Silu": jax.nn.silu, "Softplus": jax.nn.softplus}


def translate(layer: Json, shape: Shape, parametrization: str) -> Any:
    """The stax layer for inputs of this shape. It refuses what the peer has no layer for."""

    def per_axis(size: int | list[int]) -> Shape:
        return (size,) * (len(shape) - 2) if isinstance(size, int) else tuple(size)

    def scales(w_std: float, b_std: float) -> Json:
        return {"W_std": w_std, "b_std": b_std or None, "parameterization": parametrization}

    def joined(how: str, branches: list[Any]) -> Any:
        return stax.serial(stax.FanOut(len(branches)), stax.parallel(*branches), JOINS[how]())

    branch = partial(translate, shape=shape, parametrization=parametrization)
    match name := layer["type"]:
        case "Serial":
            return chain(layer["layers"], shape, parametrization)
        case "Residual":
            shortcut = layer.get("shortcut", {"type": "Identity"})
            return joined("Sum", [branch(shortcut), chain(layer["layers"], shape, parametrization)])
        case "Sum" | "Concat" | "Product":
            return joined(name, [*map(branch, layer["layers"])])
        case "Dense":
            return stax.Dense(layer["width"], **scales(layer["w_std"], layer["b_std"]))
        case "Embedding":  # of one-hot rows
            return stax.Dense(layer["width"], **scales(math.sqrt(layer["vocabulary"]), 0))
        case "Conv" | "ConvTranspose" | "ConvLocal" if "dilation" not in layer:
            window = per_axis(layer["size"]), per_axis(layer["stride"]), layer["padding"].upper()
            return getattr(stax, name)(layer["width"], *window, **scales(layer["w_std"], layer["b_std"]))
        case "AvgPool" | "SumPool":
            size, stride = per_axis(layer["size"]), per_axis(layer["stride"] or layer["size"])
            return getattr(stax, name)(size, stride, layer.get("padding", "valid").upper())
        case "Resize":
            return stax.ImageResize((-1, *per_axis(layer["size"]), -1), layer["method"])
        case "Select":
            return stax.Index((slice(None), *(slice(*one) if isinstance(one, list) else one for one in layer["index"])))
        case "Positions":  # a ConvLocal has a bias for each position, and nothing else if its input is 0
            local = stax.ConvLocal(shape[-1], per_axis(1), **scales(1.0, layer["std"]))
            biases = stax.serial(stax.Dense(1, W_std=0.0), local)
            return joined("Sum", [stax.Identity(), biases])
        case "TimedPositions":
            return timed_positions(layer["std"])
        case "Attention" if not layer["causal"] and parametrization == "ntk":
            return attention(layer)
        case "Aggregate":
            return stax.Aggregate(to_dense=partial(pattern, layer))
        case "Dropout":
            return stax.Dropout(1 - layer["p"])
        case "LayerNorm":
            return stax.LayerNorm(eps=1e-30)  # masked positions have variance 0
        case "Rff":
            return stax.Rbf(layer["gamma"] / 2)
        case "NormalizedRff":
            return stax.ExpNormalized(layer["gamma"])
        case _ if name in INTEGRATED:
            return stax.ElementwiseNumerical(INTEGRATED[name], deg=100)
    return getattr(stax, name)(*(value for key, value in layer.items() if key != "type"))


def chain(layers: list[Json], shape: Shape, parametrization: str) -> Any:
    parts = []
    while layers:
        first, *layers = layers
        if first["type"] == "Positions" and layers and layers[0]["type"] == "Attention":
            second, *layers = layers
            parts.append(attention(second, pos_emb_type="SUM", W_pos_emb_std=first["std"], val_pos_emb=True))
        else:
            parts.append(translate(first, shape, parametrization))
        shape = output_shape(parts[-1], shape)
    return stax.serial(*parts)


def output_shape(layer: Any, shape: Shape) -> Shape:
    found = []
    jax.eval_shape(lambda: found.append(layer[0](jax.random.PRNGKey(0), shape)[0]))
    return tuple(map(int, found[0]))


def attention(layer: Json, **positions: object) -> Any:
    head = math.ceil(layer["width"] / layer["heads"])
    scales = {"W_key_std": layer["qk_std"], "W_out_std": layer["w_std"], "b_std": layer["b_std"] or None}
    return stax.GlobalSelfAttention(layer["width"], head, head, layer["heads"], **scales, **positions)


@stax.layer
def timed_positions(std: float) -> Any:
    """Positions of a sequence as one addition. Through a ConvLocal they would cost the peer a tenth of its time."""

    def kernel_fn(k: Any, **_: object) -> Any:
        shift = std**2 * jnp.eye(k.nngp.shape[-1], dtype=k.nngp.dtype)
        parts = {name: getattr(k, name) for name in ("cov1", "cov2", "nngp", "ntk")}
        return k.replace(**{name: values + shift for name, values in parts.items() if values is not None})

    return *stax.Identity()[:2], kernel_fn


def pattern(layer: Json, adjacency: jax.Array) -> jax.Array:
    """The peer leaves loops and degrees to its caller, and its entry [i, j] carries node i to node j."""
    weights = adjacency + layer["self_loops"] * jnp.eye(adjacency.shape[-1], dtype=adjacency.dtype)
    degrees = weights.sum(-1, keepdims=True)
    inverse = jnp.where(degrees > 0, 1 / degrees, 0)
    if layer["normalize"] == "mean":
        weights = inverse * weights
    elif layer["normalize"] == "symmetric":
        weights = jnp.sqrt(inverse) * weights * jnp.sqrt(inverse).mT
    return weights.mT
