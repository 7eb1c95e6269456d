"""Exact kernels of infinitely wide neural networks, and models fitted with them.

Only the names in `__all__` are public. They load on first use, so that importing the package is instant.
"""

import lazy_loader as _lazy_loader

from widelimit import _aliases
from widelimit._util import extras as _extras
from widelimit._util import forking as _forking  # noqa: F401  # it must be in place before any name loads

__version__ = "0.1.0"

_load, _, __all__ = _lazy_loader.attach_stub(__name__, __file__)
_aliases.install(__all__)


def __getattr__(name: str) -> object:
    try:
        return globals().setdefault(name, _load(name))
    except _extras.MissingExtraError as error:  # only a call fails, so that `import *` and help() work without extras
        return _extras.unavailable(name, error)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
