"""The errors and warnings that users see."""

from collections.abc import Iterator
from contextlib import contextmanager


class WidelimitError(ValueError):
    """A bad value or an impossible request. The message names the cause and the remedy."""


class ArchitectureError(WidelimitError):
    """A network that has no infinite-width limit, or does not fit its input."""


class AccuracyError(WidelimitError):
    """A result that cannot be computed to its stated accuracy."""


class ResourceError(WidelimitError):
    """A job that does not fit in memory or on the disk."""


class FileFormatError(WidelimitError):
    """A data, model or network file that cannot be read."""


class DamagedFileError(FileFormatError):
    """Unlike a file from a newer release, it may be replaced."""


class MissingExtraError(WidelimitError, ImportError):
    """An optional dependency that is not installed. The message has the command that installs it."""


class _MissingAttributeError(WidelimitError, AttributeError):
    pass


class _CostlyAttributeError(ResourceError, AttributeError):
    pass


class SingularMatrixWarning(UserWarning):
    """The kernel matrix is singular at its precision, so the pseudo-inverse was used."""


@contextmanager
def explained(
    cause: str, remedy: str, *errors: type[Exception], kind: type[WidelimitError] = FileFormatError
) -> Iterator[None]:
    """Raise a library's `errors` as "cause (its own words). remedy". Ours pass, although they are ValueErrors."""
    try:
        yield
    except WidelimitError:
        raise
    except errors as error:
        raise kind(f"{cause} ({error}). {remedy}") from None


@contextmanager
def as_missing_attribute() -> Iterator[None]:
    """For an attribute that is computed on first use. `hasattr` then says False where it is refused."""
    try:
        yield
    except WidelimitError as error:
        raise (_CostlyAttributeError if isinstance(error, ResourceError) else _MissingAttributeError)(
            str(error)
        ) from None


@contextmanager
def prefixed(context: str) -> Iterator[None]:
    """Put a sentence before the message of any of our errors."""
    try:
        yield
    except WidelimitError as error:
        raise type(error)(f"{context} {error}".lstrip()) from None
