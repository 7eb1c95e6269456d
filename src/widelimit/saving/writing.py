"""A model as a JSON value, and the arrays that this names."""

import json
import math
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline

import widelimit as wl
from widelimit._util.byte_codes import as_byte_codes
from widelimit._util.checks import Array
from widelimit._util.errors import WidelimitError
from widelimit._util.ragged import Graph, Ragged, holds_samples
from widelimit._util.rows import is_sparse, plain
from widelimit._util.saved import Saved, fitted_state
from widelimit.estimators.base import KernelModel
from widelimit.matrices.fitting import unfrozen
from widelimit.networks.layers import Layer
from widelimit.saving.parts import SPARSE_PARTS, TYPES, learned_fields, saved_settings, witness


def describe(model: object) -> tuple[object, dict[str, Array]]:
    arrays: dict[str, Array] = {}
    names: dict[int, str] = {}  # an array that two objects share is stored once
    of_modules: list[tuple[object, object]] = []

    def members(items: dict[str, object]) -> dict[str, object]:
        return {name: (features if name == "features_" else encode)(unfrozen(value)) for name, value in items.items()}

    def features(value: Any) -> object:
        coded = as_byte_codes(value) if isinstance(value, np.ndarray) else None
        return {"type": "coded", "codes": encode(coded[0]), "steps": encode(coded[1])} if coded else encode(value)

    def encode(value: Any) -> object:
        kind = type(value).__name__
        if isinstance(value, np.generic) and value.dtype.kind in "biufU":
            return encode(value.item())
        if isinstance(value, float) and not math.isfinite(value):  # JSON has no infinity
            return {"type": "float", "text": repr(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, tuple | list):
            return [encode(part) for part in value]
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            name = names.setdefault(id(value), str(len(names)))
            arrays[name] = np.asarray(value, value.dtype.newbyteorder("=") if value.itemsize <= 8 else float, order="C")
            return {"type": "array", "name": name}
        if isinstance(value, Ragged) or holds_samples(value):
            return _packed(list(plain(value)), encode)
        if isinstance(value, np.ndarray) and value.dtype.kind in "UO":
            return {"type": "labels", "dtype": value.dtype.str, "items": encode(value.tolist())}
        if is_sparse(value):
            parts = {name: encode(getattr(value, name)) for name in SPARSE_PARTS}
            return {"type": "sparse", "shape": encode(value.shape), **parts}
        if isinstance(value, dict) and all(isinstance(name, str) for name in value):
            return {"type": "dict", "items": encode(list(value.items()))}
        if isinstance(value, Layer):
            return {"type": "network", "json": json.loads(wl.to_json(value))}
        if type(value) is Pipeline:
            return {"type": "Pipeline", "steps": encode(value.steps)}
        if TYPES.get(kind) is type(value):
            if isinstance(value, KernelModel) and fitted_state(value):
                value._add_weights()
            settings = {name: getattr(value, name) for name in saved_settings(type(value))}
            learned = {name: getattr(value, name) for name in learned_fields(type(value))}
            fitted = fitted_state(value) if isinstance(value, Saved) else learned
            before = len(of_modules)
            entry: dict[str, object] = {"type": kind, "settings": members(settings)} | (
                {"fitted": members(fitted)} if fitted else {}
            )
            if isinstance(value, KernelModel) and len(of_modules) > before:
                entry["witness"] = encode(witness(value))
            return entry
        if plain_form := _of_pytorch(value, (held for held, _ in of_modules)):
            of_modules.append((value, plain_form))  # which keeps alive the arrays that `names` knows by id
            return {"type": "module", "content": encode(plain_form)}
        raise WidelimitError(
            f"A model that holds a {kind} cannot be saved: a model file has plain data and no Python code. Use "
            "widelimit's own kernels and preprocessing steps, and numbers or text as classes."
        )

    return encode(model), arrays


def _packed(samples: list[Any], encode: Callable[[object], object]) -> dict[str, object]:
    """A few long arrays, since the header of a file has no room for one for each sample."""
    if isinstance(samples[0], Graph):
        nodes, edges = [graph.nodes for graph in samples], [_edge_rows(graph.edges) for graph in samples]
        return {"type": "graphs", "nodes": _packed(nodes, encode), "edges": _packed(edges, encode)}
    values, shapes = np.concatenate([one.ravel() for one in samples]), np.array([one.shape for one in samples])
    return {"type": "ragged", "values": encode(values), "shapes": encode(shapes)}


def _edge_rows(edges: Any) -> Array:
    return np.column_stack([*(listed := edges.tocoo()).coords, listed.data]) if is_sparse(edges) else edges


def _of_pytorch(value: object, earlier: Iterable[object]) -> object:
    if "torch" not in sys.modules:
        return None
    from widelimit.features.stored_modules import described

    return described(value, earlier)
