"""Loading an image model through transformers, from plain data only, and running it."""

import itertools
import json
import shutil
import tempfile
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from PIL import Image
from safetensors.torch import load_file

from widelimit._util.checks import Array, spans
from widelimit._util.errors import FileFormatError, explained
from widelimit._util.pytorch import Tensor, torch
from widelimit.features.devices import on_best_device
from widelimit.features.pretrained_files import SETTINGS, weight_files

_BATCH = {"cpu": 4, "cuda": 64}
_ACTIVATIONS_PER_VALUE = 50  # at one time, for each value of the input
_PLAIN: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
_lock = threading.Lock()  # the logging that loading silences is global, and a model is on one device at a time


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers lists the weights of the classifier that we leave out."""
    logs = transformers.utils.logging
    level, bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logs.set_verbosity(level)
        if bars:
            logs.enable_progress_bar()


def _settings(folder: Path) -> tuple[Any, Any]:
    """Of the model and its image processor. transformers sees only the hashed files, as it would prefer others."""

    def self_contained(part: dict[str, Any]) -> dict[str, Any]:
        if "auto_map" in part and part.get("model_type", "") not in transformers.CONFIG_MAPPING:
            raise ValueError("it needs code of its own")
        if isinstance(part.get("backbone"), str) and not part.get("backbone_config"):
            raise ValueError("its settings name another model, which would be looked up on the hub")
        return part

    json.loads((folder / "config.json").read_bytes(), object_hook=self_contained)
    with tempfile.TemporaryDirectory() as alone:
        for name in SETTINGS:
            shutil.copy(folder / name, alone)
        config = transformers.AutoConfig.from_pretrained(alone, **_PLAIN)
        return config, transformers.AutoImageProcessor.from_pretrained(alone, use_fast=False, **_PLAIN)


class Network:
    def __init__(self, folder: Path, key: str) -> None:
        config, self._processor = _settings(folder)
        if hasattr(config, "quantization_config"):
            raise ValueError("its weights are quantized")
        # The files choose neither which others are opened, nor an attention whose code comes from the hub.
        weights = {name: part.clone() for path in weight_files(folder) for name, part in load_file(path).items()}
        kinds: Any = transformers.MODEL_MAPPING[type(config)]
        config._attn_implementation = None
        model, report = (kinds[0] if isinstance(kinds, tuple) else kinds).from_pretrained(
            None, config=config, state_dict=weights, dtype=torch.float32, output_loading_info=True
        )
        # What the files lack is random. A classifier's often lack the pooler, which it never used.
        missing = sorted(name for name in report["missing_keys"] if not name.endswith("mask_token"))
        if needed := [name for name in missing if not name.startswith("pooler.")]:
            raise ValueError(f"it has no weights for {needed[0]}")
        self._model, self._pools, self._key = getattr(model, "vision_model", model).eval(), not missing, key
        self._has_class_token = any(name.endswith(("cls_token", "class_embedding")) for name in weights)

        example = self._prepared(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8))
        with torch.inference_mode():
            first, second = self._pooled(example), self._pooled(example)
        if not torch.allclose(first, second, atol=1e-4 * float(first.abs().max())):
            raise ValueError("its features are random, or not finite")
        self.width, self.side = first.shape[1], max(example.shape[2:])
        held = sum(part.nbytes for part in model.parameters())
        self.bytes = held + max(held, _BATCH["cpu"] * _ACTIVATIONS_PER_VALUE * example.nbytes)

    def _prepared(self, image: Array) -> Tensor:
        return self._processor(images=[Image.fromarray(image)], return_tensors="pt")["pixel_values"].float()

    def _pooled(self, pixels: Tensor) -> Tensor:
        output = self._model(pixel_values=pixels, return_dict=True)
        if self._pools and (pooled := getattr(output, "pooler_output", None)) is not None:
            return pooled.flatten(1)
        states = output.last_hidden_state
        if states.ndim > 3:
            return states.flatten(2).mean(2)
        return states[:, 0] if self._has_class_token else states.mean(1)

    def __call__(self, images: Sequence[Array]) -> Array:
        """The float32 features of images of bytes, each (height, width, 3)."""

        def run(some: Any, device: str) -> Array:
            with torch.inference_mode(False):  # the weights outlive this call
                self._model.to(device)
            parts = []
            for rows in spans(len(some), _BATCH.get(device, 1)):
                for _, alike in itertools.groupby(map(self._prepared, some[rows]), lambda pixels: pixels.shape):
                    parts.append(self._pooled(torch.cat(list(alike)).to(device)).cpu().numpy().copy())
            return np.concatenate(parts)

        with _lock:
            return on_best_device(self._key, run, images)  # type: ignore[arg-type]


@lru_cache(maxsize=2)
def loaded(name: str, folder: Path, content_hash: str) -> Network:
    cause = f"The pretrained model {name} cannot be used"
    remedy = "Name an image model that transformers runs with no code of the model's own."
    with _lock, _quietly(), torch.random.fork_rng([]), explained(cause, remedy, Exception, kind=FileFormatError):
        return Network(folder, content_hash)
