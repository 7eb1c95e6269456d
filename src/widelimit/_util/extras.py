"""Optional dependencies."""

from importlib import util

from widelimit._util.errors import MissingExtraError


def is_installed(package: str) -> bool:
    return util.find_spec(package) is not None


def how_to_install(extra: str) -> str:
    return f'In a clone of widelimit, run: pip install ".[{extra}]"'


def require_extra(extra: str, package: str) -> None:
    if not is_installed(package):
        raise MissingExtraError(f"This needs the package {package}. {how_to_install(extra)}")


def unavailable(name: str, error: MissingExtraError) -> type:
    """What stands for a function or a class whose extra is missing. It is a class, so that `isinstance` takes it."""

    def fail(*args: object, **kwargs: object) -> None:
        raise error.with_traceback(None)

    return type(name, (), {"__new__": fail, "__doc__": str(error), "__module__": "widelimit"})
