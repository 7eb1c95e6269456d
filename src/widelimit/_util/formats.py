"""The name and version that every stored format carries."""

from widelimit._util.errors import FileFormatError


def check_format(header: object, name: str, newest: int, subject: str) -> int:
    """Return the version of `header`, a decoded JSON object, if this release can read it."""
    version = header.get("version") if isinstance(header, dict) and header.get("format") == name else None
    if type(version) is not int or version < 1:
        raise FileFormatError(f'{subject} is not in the {name} format: it needs "format": "{name}" and "version": 1.')
    if version > newest:
        raise FileFormatError(
            f"{subject} has format version {version}, and this widelimit reads up to {newest}. Upgrade widelimit."
        )
    return version
