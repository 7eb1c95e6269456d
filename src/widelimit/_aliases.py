"""Modules that the pickles and the clients of earlier releases name, and where their contents are now."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "finite.function": "empirical.function",
    "finite.snapshot": "empirical.snapshot",
    "kernels.composed": "features.composed",
    "kernels.empirical": "empirical.kernel",
    "kernels.patch_features": "features.patch_features",
    "kernels.random_features": "features.random_features",
    "matrices.cluster.version": "cluster.version",
    "matrices.cluster.worker": "cluster.worker",
    "models.auto": "auto.estimators",
    "models.estimators": "estimators.kernel_models",
    "models.leave_one_out": "estimators.leave_one_out",
}


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        known = any(f"widelimit.{old}.".startswith(f"{name}.") for old in MOVED)
        return ModuleSpec(name, self, is_package=True) if known else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if new := MOVED.get(module.__name__.removeprefix("widelimit.")):
            vars(module).update({k: v for k, v in vars(import_module(f"widelimit.{new}")).items() if k[:2] != "__"})


sys.meta_path.append(_Finder())
