"""This machine's vector width, and LLVM text to machine code, cached on disk between processes."""

import ctypes
import hashlib
import logging
import math
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from widelimit import __version__
from widelimit._llvm.writer import ENTRY_POINT
from widelimit._util.atomic import replacing
from widelimit._util.checks import Array
from widelimit._util.errors import WidelimitError
from widelimit._util.forking import unforked

_log = logging.getLogger(__name__)
_CACHE_LINE = 64
_DIGEST_BYTES = 32


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str

    @property
    def vector_bits(self) -> int:
        features = self.features.split(",")
        return 512 if "+avx512f" in features else 256 if "+avx" in features else 128  # 128: SSE and NEON

    def machine(self) -> llvm.TargetMachine:
        target = llvm.Target.from_triple(self.triple)
        # The JIT's default addressing spends a register and an instruction on every constant of a polynomial.
        near = self.triple.startswith("x86_64") and "linux" in self.triple
        addressing = {"reloc": "pic", "codemodel": "small"} if near else {}
        return target.create_target_machine(cpu=self.cpu, features=self.features, opt=3, jit=True, **addressing)


@cache
def host() -> Target:
    with unforked():
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        features = ""
        with suppress(RuntimeError):  # some systems do not list features; the processor's name then implies them
            features = llvm.get_host_cpu_features().flatten()
        return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def optimized(text: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The code is already vectorized and unrolled as far as the registers allow.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


class Program:
    """A compiled function of arrays and integers. It releases the GIL while it runs."""

    def __init__(self, text: str) -> None:
        target = host()
        key = hashlib.sha256(f"{__version__} {llvmlite.__version__} {target} {text}".encode()).hexdigest()
        with unforked():  # LLVM's global context is not thread-safe either
            machine, path = target.machine(), cache_folder() / f"{key}.o"
            binary = _read_cached(path)
            if binary is None:
                binary = machine.emit_object(optimized(text, machine))
                _write_cached(path, binary)
            # llvmlite's own memory manager keeps code and constants close enough for near addressing.
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine, use_lmm=True)
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(binary))
            self._engine.finalize_object()
            self.address = self._engine.get_function_address(ENTRY_POINT)
            self._function = ctypes.CFUNCTYPE(None)(self.address)

    def __call__(self, *arguments: Array | int) -> None:
        self._function(
            *(
                ctypes.c_void_p(one.ctypes.data) if isinstance(one, np.ndarray) else ctypes.c_int64(one)
                for one in arguments
            )
        )


@lru_cache(maxsize=128)
def compiled(text: str) -> Program:
    """Networks that differ only in their settings have the same text, and so share a program."""
    return Program(text)


def cache_folder() -> Path:
    if chosen := os.environ.get("WIDELIMIT_CACHE"):
        return Path(chosen)
    import platformdirs  # only here, so that `make bench-gpu` runs where nothing can be installed

    return Path(platformdirs.user_cache_dir("widelimit"))


def _read_cached(path: Path) -> bytes | None:
    try:
        contents = path.read_bytes()
    except OSError:
        return None
    # Damaged machine code would crash the process or, worse, give wrong numbers.
    digest, binary = contents[:_DIGEST_BYTES], contents[_DIGEST_BYTES:]
    return binary if hashlib.sha256(path.name.encode() + binary).digest() == digest else None


def _write_cached(path: Path, binary: bytes) -> None:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(path) as temporary:
            temporary.write_bytes(hashlib.sha256(path.name.encode() + binary).digest() + binary)
    except (OSError, WidelimitError) as error:
        _log.info("Compiled code cannot be cached, so each process will compile it again: %s", error)


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Zeros that start on a cache line: a vector that straddles two lines costs two loads."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.zeros(size + _CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % _CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)
