"""A Griffe extension that tidies what the generated reference learns from inspecting the live objects."""

import inspect
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import griffe
import numpy as np
from numpy.typing import ArrayLike

ARRAY_LIKE = set(get_args(ArrayLike))


def spelled(kind: Any) -> str:
    """A type as the source writes it. At run time, NumPy's aliases have become long unions of private names."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        if ARRAY_LIKE and ARRAY_LIKE.issubset(parts):
            parts = ("ArrayLike", *(part for part in parts if part not in ARRAY_LIKE))
        return " | ".join(map(spelled, parts))
    if origin is Literal:
        return " | ".join(map(repr, parts))
    if isinstance(kind, list):
        return f"[{', '.join(map(spelled, kind))}]"
    if parts and origin is not np.ndarray:
        return spelled(origin) + spelled(list(parts))
    if kind is NoneType:
        return "None"
    return "..." if kind is ... else getattr(kind, "__name__", getattr(kind, "__forward_arg__", str(kind)))


class Tidy(griffe.Extension):
    def on_function_instance(self, *, node: griffe.ObjectNode, func: griffe.Function, **_: object) -> None:
        func.parameters = griffe.Parameters(*(each for each in func.parameters if not each.name.startswith("_")))
        written = inspect.get_annotations(node.obj)
        for parameter in func.parameters:
            if parameter.name in written:
                parameter.annotation = spelled(written[parameter.name])
        if "return" in written:
            func.returns = spelled(written["return"])

    def on_attribute_instance(self, *, node: griffe.ObjectNode, attr: griffe.Attribute, **_: object) -> None:
        if "property" not in attr.labels:
            attr.docstring = None  # a default value has its type's, such as float's; without one it is not shown
