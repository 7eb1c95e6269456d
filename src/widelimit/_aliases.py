"""The names in pickles. A new pickle says `widelimit.Kernel`, and an old one names a module that may have gone."""

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import FunctionType, ModuleType

PUBLIC = ""  # for a module of which only public names were pickled. Every module below still gives those.
# Where the contents of a module are now, or with "module:name", where one of them is.
MOVED = {
    "core.errors": "_util.errors",
    "core.features:FeatureForm": "_aliases:Discarded",
    "core.rows": "_util.rows",
    "finite.batches": "empirical.batches",
    "finite.empirical": PUBLIC,
    "finite.function": "empirical.function",
    "finite.linearized": "empirical.linearized",
    "finite.snapshot": "empirical.snapshot",
    "finite.twin": "empirical.twin",
    "kernels.empirical": "empirical.kernel",
    "kernels.patch_features": PUBLIC,
    "kernels.random_features": PUBLIC,
    "matrices.cluster.version": "cluster.version",  # an old client calls these two on its workers
    "matrices.cluster.worker": "cluster.worker",
    "matrices.factory": PUBLIC,
    "matrices.feature_files": "matrices.store",
    "matrices.feature_gram": "matrices.feature_source",
    "models.auto": PUBLIC,
    "models.dynamics": "analysis.dynamics",
    "models.estimators": PUBLIC,
    "models.files": PUBLIC,
    "models.leave_one_out:HeldOut": "_aliases:Discarded",
    "models.losses": "analysis.losses",
    "networks.layers": PUBLIC,
    "views.report.document": "views.reporting",
}
_OLD_MODULES = {f"widelimit.{old.partition(':')[0]}" for old in MOVED}
_public_names: set[str] = set()


class Discarded(tuple[object, ...]):
    """For a named tuple that its owner's migration drops, so that today's class is free to change."""

    def __new__(cls, *fields: object) -> "Discarded":
        return super().__new__(cls)


def _moved(module: str, name: str) -> object:
    old = module.removeprefix("widelimit.")
    if place := MOVED.get(f"{old}:{name}"):
        new, _, name = place.partition(":")
    elif name in _public_names:
        return getattr(sys.modules["widelimit"], name)
    elif not (new := MOVED.get(old, "")) or name.startswith("__"):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return getattr(import_module(f"widelimit.{new}"), name)


class _Home(str):
    """The `__module__` of a public name, which goes into a pickle as "widelimit".

    To set it to that outright would hide the source from `inspect`, from doctest and from the type hints' readers.
    """

    name: str

    def __reduce__(self) -> tuple[type, tuple[str]]:
        public = getattr(sys.modules["widelimit"], self.name).__module__ == self  # or else it is a private namesake
        return str, ("widelimit" if public else str(self),)


def _adapt(module: ModuleType) -> None:
    if module.__name__ in _OLD_MODULES:
        vars(module)["__getattr__"] = partial(_moved, module.__name__)
    for name in vars(module).keys() & _public_names:
        if isinstance(value := vars(module)[name], type | FunctionType) and value.__module__ == module.__name__:
            line = vars(value).get("__firstlineno__")  # Python 3.13 forgets it when the module is set
            value.__module__ = home = _Home(module.__name__)
            home.name = name
            if line:
                value.__firstlineno__ = line  # type: ignore[union-attr]


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if self.path:  # a module that has gone has no source
            super().exec_module(module)
        _adapt(module)


class _Finder:
    """Modules load lazily, and a pickle may be the first to ask for one, so each is adapted as it is imported."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith("widelimit."):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        elif not spec and any(f"{old}.".startswith(f"{name}.") for old in _OLD_MODULES):
            spec = ModuleSpec(name, _Loader(name, ""), is_package=True)
        return spec


def install(public_names: Sequence[str]) -> None:
    _public_names.update(public_names)
    for name, module in list(sys.modules.items()):
        if name.startswith("widelimit."):
            _adapt(module)
    sys.meta_path.insert(0, _Finder())
