"""A folder of pictures, with a folder for each class if they have classes."""

import logging
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from widelimit.data.images.decoding import SUFFIXES, decoded, size_of
from widelimit.data.images.shaping import common_size, stacked
from widelimit.data.request import SPLIT_WORDS, Data, Request, listed, split_name

_log = logging.getLogger(__name__)
_UNREADABLE = {".heic", ".heif", ".avif", ".jxl", ".jp2", ".dng", ".cr2", ".nef", ".dcm", ".svg", ".psd"}
PICTURE_SUFFIXES = SUFFIXES | _UNREADABLE


def read_pictures(request: Request, files: Sequence[Path]) -> Data:
    """`files` are all the visible ones under the request's path."""
    root = request.path if request.path.is_dir() else request.path.parent
    pictures = [path for path in files if path.suffix.lower() in PICTURE_SUFFIXES]
    if others := [path.name for path in files if path.suffix.lower() not in PICTURE_SUFFIXES]:
        _log.info("Ignoring what is not a picture: %s.", listed(others, 3))
    tops = {path.relative_to(root).parts[0] for path in pictures}
    splits = {split_name(top): top for top in tops if re.fullmatch(SPLIT_WORDS, top.lower())}
    if "train" in splits and len(splits) < len(tops) and len(splits) > 1:
        raise request.problem(f"{min(tops - set(splits.values()))} belongs to no split. Move it into one, or out.")
    if split := request.choose_split(splits if len(splits) == len(tops) else ()):
        root /= splits[split]
        pictures = [path for path in pictures if path.is_relative_to(root)]
    if unreadable := [path for path in pictures if path.suffix.lower() in _UNREADABLE]:
        raise request.problem(
            f"{unreadable[0].name} is in a format that widelimit cannot read. Save it as PNG or JPEG."
        )

    names = [path.relative_to(root) for path in pictures]
    loose = [name for name in names if len(name.parts) == 1]
    labels = None
    if request.labelled and len(loose) < len(names):
        if loose:
            raise request.problem(f"{loose[0]} is in no class's folder. Move it into one, or out.")
        labels = np.array([unicodedata.normalize("NFC", name.parts[0]) for name in names])
    size = common_size([size_of(path, str(path)) for path in pictures], request.size, request.shrink)
    images = stacked((decoded(path, str(path)) for path in pictures), len(pictures), size)
    return Data(images, labels, files=[name.as_posix() for name in names])
