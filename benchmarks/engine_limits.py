"""Runs the sections of the engine's benchmark. Each is a file in engine/ with a function `run`."""

import argparse
from importlib import import_module
from pathlib import Path

SECTIONS = sorted(path.stem for path in (Path(__file__).parent / "engine").glob("*.py"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"Any of {', '.join(SECTIONS)}. Default: all.")
    chosen = parser.parse_args().sections or SECTIONS
    if unknown := [name for name in chosen if name not in SECTIONS]:
        parser.error(f"There is no section {unknown[0]}. Choose from {', '.join(SECTIONS)}.")
    for name in chosen:
        import_module(f"engine.{name}").run()


if __name__ == "__main__":
    main()
