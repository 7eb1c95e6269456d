"""Optional dependencies."""

from importlib.util import find_spec

from widelimit._util.errors import MissingExtraError


def require_extra(extra: str, package: str) -> None:
    if find_spec(package) is None:
        raise MissingExtraError(
            f'This needs the package {package}. In a clone of widelimit, run: pip install ".[{extra}]"'
        )
