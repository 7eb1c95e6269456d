"""A folder of pictures, with a folder for each class if they have classes."""

import logging
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from widelimit.data.images.decoding import SUFFIXES
from widelimit.data.images.pictures import Pictures
from widelimit.data.request import SPLIT_WORDS, Data, Request, listed, split_of

_log = logging.getLogger(__name__)
_UNREADABLE = {".heic", ".heif", ".jxl", ".jp2", ".dng", ".cr2", ".nef", ".dcm", ".svg", ".psd"}
PICTURE_SUFFIXES = SUFFIXES | _UNREADABLE


def read_pictures(request: Request, files: Sequence[Path]) -> Data:
    """`files` are all the visible ones under the request's path."""
    root = request.path if request.path.is_dir() else request.path.parent
    pictures = [path for path in files if path.suffix.lower() in PICTURE_SUFFIXES]
    if others := [path.name for path in files if path.suffix.lower() not in PICTURE_SUFFIXES]:
        _log.info("Ignoring what is not a picture: %s.", listed(others, 3))
    root = _inside_wrappers(root, pictures)
    tops = {path.relative_to(root).parts[0] for path in pictures}
    splits = {
        split: top for top in sorted(tops) if (split := split_of(Path(top.replace(".", "_")))) and (root / top).is_dir()
    }
    nested = "train" in splits and any(path.is_dir() for path in (root / splits["train"]).iterdir())
    if not (nested or (len(splits) == len(tops) and all(re.fullmatch(SPLIT_WORDS, top.lower()) for top in tops))):
        splits = {}  # classes such as "train" and "bus"
    if split := request.choose_split(splits):
        pictures = [path for path in pictures if path.is_relative_to(root / splits[split])]
        root = _inside_wrappers(root / splits[split], pictures)
        _log.info("Reading %s.", root)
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
        if any(len(name.parts) > 2 for name in names):
            _log.warning(
                "The classes are %s. Pictures in their subfolders count as theirs.", listed(np.unique(labels), 5)
            )
        if request.target_kind == "number":
            try:
                labels = labels.astype(np.float64)
            except ValueError:
                raise request.problem("a regression needs the pictures' folders to be named by numbers.") from None
    images = Pictures.of(pictures)
    paths = [name.as_posix() for name in names]
    return Data(images.as_requested(request), labels, files=paths, originals=images, unit="file")


def _inside_wrappers(folder: Path, pictures: list[Path]) -> Path:
    """An archive often unpacks into one folder that holds only the folders that matter."""
    names = [path.relative_to(folder).parts for path in pictures]
    wraps = len({name[0] for name in names}) == 1 and min(map(len, names)) > 2 and not split_of(Path(names[0][0]))
    return _inside_wrappers(folder / names[0][0], pictures) if wraps else folder
