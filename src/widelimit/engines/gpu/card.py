"""Loading generated source, and launching its kernels."""

import hashlib
import importlib
import os
import sys
import warnings
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import mkdtemp
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

from widelimit._llvm.machine import cache_folder
from widelimit._util.atomic import replacing
from widelimit._util.errors import WidelimitError
from widelimit._util.extras import require_extra
from widelimit._util.gpu import driver, has_card, require_compilable_card

CardArray: TypeAlias = Any  # numba-cuda is optional, and has no types


class Launch(NamedTuple):
    """The settings that `make bench-gpu` sweeps."""

    strip: int = 8  # columns for each thread in float32, up to 24, and half as many in float64
    threads: int = 128  # in a block
    most_blocks: int = 1 << 20
    batch_bytes: int = 1 << 30  # of the tensors between segments


def simulated() -> bool:
    return os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0")


def require_card() -> None:
    if not (has_card() or simulated()):
        raise WidelimitError(
            'The engine "gpu" needs an NVIDIA GPU and its driver, and none was found. Use "cpu" or "auto".'
        )
    require_extra("gpu", "numba_cuda")
    if not simulated():
        require_compilable_card()


def auto_may_use_card() -> bool:
    return driver() is not None and not simulated() and find_spec("numba_cuda") is not None


def cuda() -> ModuleType:
    return importlib.import_module("numba.cuda")


def free_bytes() -> int:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()  # it may still hold an earlier matrix's memory
    return 1 << 30 if simulated() else int(cuda().current_context().get_memory_info().free)


def loaded(text: str) -> ModuleType:
    """Numba caches only the kernels of files, so the source goes to one that is named by its hash."""
    name = f"widelimit_gpu_{hashlib.sha256(text.encode()).hexdigest()[:32]}"
    if name not in sys.modules:
        try:
            path = _written(cache_folder() / f"{name}.py", text)
        except (OSError, WidelimitError):
            path = _written(Path(mkdtemp(prefix="widelimit-")) / f"{name}.py", text)
        module = ModuleType(name)
        module.__file__ = str(path)
        exec(compile(text, path, "exec"), vars(module))
        sys.modules[name] = module
    return sys.modules[name]


def _written(path: Path, text: str) -> Path:
    with suppress(OSError):
        if path.read_bytes() == text.encode():  # writing it again would make Numba's cache stale
            return path
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with replacing(path) as temporary:
        temporary.write_bytes(text.encode())
    return path


def launch(kernel: Any, work: int, settings: Launch, *arguments: CardArray | int) -> None:
    """Every kernel strides over its `work` items, so any number of threads covers them."""
    threads, most_blocks = (4, 2) if simulated() else (settings.threads, settings.most_blocks)  # its threads are costly
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Grid size")  # small tiles are expected
        kernel[min(-(-work // threads), most_blocks), threads](*arguments)
