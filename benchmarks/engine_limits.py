"""Runs the sections of the engine's benchmark. Each is a file in engine/ with a function `run`."""

import argparse
import inspect
from importlib import import_module
from pathlib import Path

import llvmlite.binding as llvm

SECTIONS = sorted(path.stem for path in (Path(__file__).parent / "engine").glob("*.py"))


def hide_avx512() -> None:
    """From the engine, which asks LLVM."""
    features = llvm.get_host_cpu_features()
    features.update({name: False for name in features if name.startswith(("avx512", "avx10", "evex"))})
    llvm.get_host_cpu_features = lambda: features


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"Any of {', '.join(SECTIONS)}. Default: all.")
    parser.add_argument("--cifar", type=Path, help="CIFAR-10, as `widelimit fit` reads it")
    parser.add_argument("--fashion", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--avx2", action="store_true", help="compile as if the processor had no AVX-512")
    flags = parser.parse_args()
    if unknown := [name for name in flags.sections if name not in SECTIONS]:
        parser.error(f"There is no section {unknown[0]}. Choose from {', '.join(SECTIONS)}.")
    if flags.avx2:
        hide_avx512()
    for name in flags.sections or SECTIONS:
        run = import_module(f"engine.{name}").run
        run(**{flag: getattr(flags, flag) for flag in inspect.signature(run).parameters})


if __name__ == "__main__":
    main()
