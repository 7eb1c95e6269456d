"""The errors and warnings that users see."""

from collections.abc import Iterator
from contextlib import contextmanager


class WidelimitError(ValueError):
    """A bad value or an impossible request. The message names the cause and the remedy.

    It is a `ValueError`, and the base of the library's other errors.

    Examples:
        >>> import widelimit as wl
        >>> try:
        ...     wl.Rbf(0)
        ... except wl.WidelimitError as error:
        ...     print(error)
        sigma must be greater than 0, not 0.
    """


class ArchitectureError(WidelimitError):
    """A network that has no infinite-width limit, or does not fit its input.

    Examples:
        >>> import widelimit as wl
        >>> try:
        ...     wl.Kernel(wl.Serial(wl.Relu(), wl.Dense(1)))([[1.0]])
        ... except wl.ArchitectureError as error:
        ...     print(error)
        Layer 1 (Relu) needs Gaussian input, but it follows the input. Put a Dense or Conv between them.
    """


class AccuracyError(WidelimitError):
    """A result that cannot be computed to its stated accuracy.

    Examples:
        >>> import widelimit as wl
        >>> try:
        ...     wl.Linear()([[1e-200]])
        ... except wl.AccuracyError as error:
        ...     print(error)
        The kernel underflows float64, since all values are below 1e-150. Scale the inputs up.
    """


class ResourceError(WidelimitError):
    """A job that does not fit in memory or on the disk.

    Examples:
        >>> import widelimit as wl
        >>> try:
        ...     wl.Linear()([[1.0]] * 1000, memory="1MB")
        ... except wl.ResourceError as error:
        ...     print(error)  # doctest: +ELLIPSIS
        A 1,000 × 1,000 kernel matrix of samples of shape (1,) needs 8 MB of memory, but only 1 MB may be used. ...
    """


class FileFormatError(WidelimitError):
    """A data, model or network file that cannot be read.

    Examples:
        >>> import widelimit as wl
        >>> try:
        ...     wl.from_json('{"format": "widelimit-network", "version": 1, "network": {"type": "Dense"}}')
        ... except wl.FileFormatError as error:
        ...     print(error)
        In the network JSON, at network: Dense needs "width".
    """


class DamagedFileError(FileFormatError):
    """Unlike a file from a newer release, it may be replaced."""


class MissingExtraError(WidelimitError, ImportError):
    """An optional dependency that is not installed. The message has the command that installs it.

    A name that needs an extra can be imported without it, and fails when it is called.

    Examples:
        >>> import widelimit as wl
        >>> try:
        ...     module = wl.to_torch(wl.mlp(1), 3)
        ... except wl.MissingExtraError:
        ...     module = None  # go on without PyTorch
        >>> issubclass(wl.MissingExtraError, ImportError)
        True
    """


class _MissingAttributeError(WidelimitError, AttributeError):
    pass


class _CostlyAttributeError(ResourceError, AttributeError):
    pass


class SingularMatrixWarning(UserWarning):
    """The kernel matrix is singular at its precision, so the pseudo-inverse was used.

    A ridge avoids it, and the message says how large one must be.

    Examples:
        >>> import warnings
        >>> import widelimit as wl
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     solution = wl.solve([[1.0, 1.0], [1.0, 1.0]], [2.0, 2.0])  # two equal samples
        >>> [warning.category.__name__ for warning in caught]
        ['SingularMatrixWarning']
    """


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
