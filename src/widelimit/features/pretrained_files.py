"""The files of a pretrained model: in a folder, in the Hugging Face cache or on its hub."""

import hashlib
import logging
import re
from contextlib import suppress
from pathlib import Path

from widelimit._util.errors import FileFormatError, WidelimitError, explained

_log = logging.getLogger(__name__)
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
SETTINGS = ("config.json", "preprocessor_config.json")
_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors")


def is_hub_name(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name))


def weight_files(folder: Path) -> list[Path]:
    return next((found for pattern in _WEIGHTS if (found := sorted(folder.glob(pattern)))), [])


def _lack(folder: Path) -> str | None:
    if missing := [name for name in SETTINGS if not (folder / name).is_file()]:
        return f"has no {missing[0]}. Name an image model that transformers has saved, with its image processor."
    if not (files := weight_files(folder)):
        return "has no model.safetensors, and widelimit never unpickles weights. Save them as safetensors."
    promised = re.search(r"-of-(\d+)", files[0].name)
    return "lacks some of its weights' files. Copy it again." if promised and int(promised[1]) != len(files) else None


def located(name: str, revision: str | None) -> Path:
    """The folder with all that the model needs. That of a model from the hub is named after its commit."""
    folder = _snapshot(name, revision) if is_hub_name(name) else Path(name)
    if not folder.is_dir():
        raise FileFormatError(f"There is no pretrained model at {name}. Name its folder, or a model on the hub.")
    if lack := _lack(folder):
        raise FileFormatError(f"The pretrained model {name} {lack}")
    return folder


def _snapshot(name: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    def fetched(*patterns: str, cached: bool = False) -> Path:
        return Path(snapshot_download(name, revision=revision, allow_patterns=[*patterns], local_files_only=cached))

    with suppress(OSError, ValueError):
        if not _lack(folder := fetched(*SETTINGS, *_WEIGHTS, cached=True)):
            return folder
    _log.info("Downloading %s from the Hugging Face hub.", name)
    try:
        folder = fetched(*SETTINGS)  # a model of another kind should cost no download of its weights
        return fetched(*_WEIGHTS) if all((folder / file).is_file() for file in SETTINGS) else folder
    except Exception as error:  # the hub's clients share no class of errors, and write whole paragraphs
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise WidelimitError(
            f"{name} is no folder, and cannot be downloaded ({cause}). Check the name and the connection."
        ) from None


def content_hash(folder: Path) -> str:
    """Of the weights and both files of settings, since other resizing would give other features too."""
    total = hashlib.sha256()
    for path in (*(folder / name for name in SETTINGS), *weight_files(folder)):
        with explained(f"{path} cannot be read", "Copy it again.", OSError), path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()
