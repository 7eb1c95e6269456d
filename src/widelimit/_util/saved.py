"""How a type states what is saved of it, for model files, stores and pickles alike."""

import inspect
from collections.abc import Collection, Mapping
from typing import ClassVar

from widelimit._util.errors import FileFormatError

_IF_THE_INPUT_HAS_THEM = {"feature_names_in_", "n_features_in_"}  # scikit-learn wants them absent otherwise


class Saved:
    """Its settings are the arguments of `__init__`. Its fitted fields are its annotations that end in an underscore.

    `_added` has each setting or field that earlier releases lack, with the value that keeps their behaviour.
    `_unsaved` has the private attributes that stay out of pickles and copies. A subclass adds to both.
    """

    _added: ClassVar[Mapping[str, object]] = {}
    _unsaved: ClassVar[Collection[str]] = ()

    def __getstate__(self) -> dict[str, object]:
        return _kept(type(self), vars(self))

    def __setstate__(self, state: dict[str, object]) -> None:
        """Unlike a file, a pickle or a copy may hold more or less, as a user's subclass or program sees fit."""
        fitted = "input_shape_" in state
        added = {name: value for name, value in _added(type(self)).items() if fitted or not _is_fitted(name)}
        vars(self).update(added | _kept(type(self), state))


def _is_fitted(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")


def _lineage(kind: type) -> list[type[Saved]]:
    return [base for base in reversed(kind.__mro__) if issubclass(base, Saved)]


def _added(kind: type) -> dict[str, object]:
    """A frozen value may have them too. Its pickles need none, since its class holds the defaults."""
    return {name: value for base in reversed(kind.__mro__) for name, value in vars(base).get("_added", {}).items()}


def _kept(kind: type, state: dict[str, object]) -> dict[str, object]:
    unsaved = {name for base in _lineage(kind) for name in base._unsaved}
    return {name: value for name, value in state.items() if name not in unsaved}


def fitted_fields(kind: type) -> set[str]:
    ours = (base for base in _lineage(kind) if base.__module__.startswith("widelimit."))
    return {name for base in ours for name in inspect.get_annotations(base) if name.endswith("_")}


def migrated(kind: type, fields: Collection[str], found: Mapping[str, object], place: str) -> dict[str, object]:
    """Today's `fields`, from those that were `found` in a `place`, and any that a program has added to a model."""
    state = {name: value for name, value in _added(kind).items() if name in fields} | dict(found)
    if unknown := {name for name in state.keys() - fields if not (_lineage(kind) and _is_fitted(name))}:
        raise FileFormatError(
            f"{place} has a {kind.__name__} with {', '.join(sorted(unknown))}, which this widelimit does not know. "
            "Upgrade it."
        )
    if missing := set(fields) - state.keys() - _IF_THE_INPUT_HAS_THEM:
        raise FileFormatError(f"{place} has a {kind.__name__} that lacks {', '.join(sorted(missing))}. Fit it again.")
    return state


def fitted_state(model: Saved) -> dict[str, object]:
    """It is empty before a fit."""
    found = {name: value for name, value in vars(model).items() if _is_fitted(name)}
    return found and migrated(type(model), fitted_fields(type(model)), found, "This model")
