"""What a user's own formulas get as `xp`, and the check that they use nothing else."""

import numbers
from collections.abc import Callable
from functools import partial

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.errors import ArchitectureError, explained
from widelimit.networks.derivatives import DUAL, Dual
from widelimit.networks.maths import Term

_SHARED = ("abs", "sqrt", "exp", "expm1", "maximum", "minimum", "reciprocal")
IN_VALUES = (*_SHARED, "log", "log1p", "sin", "cos", "tanh", "erf", "sigmoid", "softplus")
IN_EXPECTATIONS = (*_SHARED, "arcsin")


class Namespace:
    """The documented part of an engine's maths. Unlike the engine's own functions, these take plain numbers too."""

    def __init__(self, xp: object, names: tuple[str, ...]) -> None:
        self._xp, self._names = xp, names

    def __getattr__(self, name: str) -> Callable[..., Term]:
        if name.startswith("_") or name not in self._names:
            raise AttributeError(f"xp has no function {name}")
        return partial(self._call, name)

    def _call(self, name: str, *arguments: Term) -> Term:
        if name == "sqrt" and self._names is IN_EXPECTATIONS:  # rounding can take a determinant below 0
            arguments = (self._call("maximum", *arguments, 0.0),)
        if all(isinstance(one, numbers.Real) for one in arguments):
            return float(getattr(DUAL, name)(*arguments))
        return getattr(self._xp, name)(*sorted(arguments, key=lambda one: isinstance(one, numbers.Real)))


def checked_formula(
    title: str, names: tuple[str, ...], count: int, formula: Callable[..., Term], *arguments: Array
) -> list[Array]:
    """Its `count` results, computed on values that allow no more than generated code does."""
    remedy = f"It may use + - * /, whole powers, numbers, and these functions of xp: {', '.join(names)}."
    with explained(f"{title} cannot run", remedy, Exception, kind=ArchitectureError), np.errstate(all="ignore"):
        returned = formula(Namespace(DUAL, names), *(Dual(one, 0.0) for one in arguments))
    results = returned if count > 1 and isinstance(returned, tuple | list) else [returned]
    values = [one.value if isinstance(one, Dual) else one for one in results if isinstance(one, Dual | numbers.Real)]
    if len(values) != count or len(results) != count:
        wanted = "σ(z)" if count == 1 else "the pair E σ(u) σ(v), E σ'(u) σ'(v)"
        raise ArchitectureError(f"{title} must return {wanted}, not a {type(returned).__name__}.")
    return [np.broadcast_to(np.asarray(value, float), arguments[0].shape) for value in values]
