"""Finds the C++ library and declares its functions (`src/api.cpp`)."""

from __future__ import annotations

import ctypes
import logging
import math
import os
from array import array
from collections.abc import Iterable
from functools import cache
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import torch  # loaded first, so that the library shares its OpenMP runtime

from foredraft.engine.errors import InputError, UnsupportedModelError
from foredraft.kernels.native import __path__ as package_path

FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, "int8": 3, "int4": 4}
LOW_BIT = ("int8", "int4")
ROUNDED = {3: "int8", 4: "int4", 5: "bfloat16"}
"""The formats that round a product's inputs, with the dtypes that ask for them."""
PAGE = 32

_TYPES = {"i": ctypes.c_int64, "p": ctypes.c_void_p, "d": ctypes.c_double}
_SIGNATURES = {
    "fd_create": "iipidd",
    "fd_free": "i",
    "fd_set_matrix": "iiipipii",
    "fd_set_vector": "iiipi",
    "fd_low_bit_copy": "iiipipi",
    "fd_forward": "ipipipipipi",
    "fd_token_vectors": "iipipi",
    "fd_create_linear": "iipiii",
    "fd_apply": "ipipi",
    "fd_create_cell": "iiiipipidd",
    "fd_step": "iiiiiidppippi",
    "fd_open": "i",
    "fd_close": "ii",
    "fd_fork": "iii",
    "fd_crop": "iii",
    "fd_keep": "iipi",
    "fd_transfer": "iippii",
    "fd_use_halves": "i",
    "fd_page_bytes": "i",
    "fd_pages_in_use": "i",
    "fd_weight_bytes": "i",
    "fd_checksum": "pii",
}
_NO_MEMORY = -2


def library() -> Any:
    """The loaded library. Its functions raise InputError or MemoryError."""
    loaded = _load()
    if isinstance(loaded, str):
        raise UnsupportedModelError(loaded)
    return loaded


@cache
def _load() -> ctypes.CDLL | str:
    # An editable install keeps the library in a second folder of this package.
    paths = [os.environ.get("FOREDRAFT_LIBRARY"), *(Path(folder, "libforedraft.so") for folder in package_path)]
    path = next((path for path in paths if path and Path(path).is_file()), None)
    try:
        if path is None:
            raise OSError("it was not built; install Foredraft again with a C++ compiler at hand")
        loaded = ctypes.CDLL(str(path))
    except OSError as error:
        logging.getLogger("foredraft").warning("Using the slower transformers backend. The native library: %s", error)
        return f"the native library: {error}"

    def check(result: Any, *_: Any) -> Any:
        if result < 0:
            raise MemoryError if result == _NO_MEMORY else InputError(loaded.fd_error().decode())
        return result

    for name, signature in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.argtypes = [_TYPES[letter] for letter in signature]
        function.restype, function.errcheck = ctypes.c_int64, check
    loaded.fd_error.restype = loaded.fd_isa.restype = ctypes.c_char_p
    loaded.fd_isa.argtypes = [ctypes.c_int64]
    return loaded


def words(values: Iterable[int]) -> array[int]:
    """An int64 array. Keep it alive while its `buffer_info()`, an address and a length, is in use."""
    try:
        return array("q", values)
    except (TypeError, OverflowError) as error:
        raise InputError(f"ids and sizes must be 64-bit integers: {error}") from None


def available_isas() -> list[str]:
    """The instruction sets that this CPU runs, the best last."""
    return [name.decode() for name in takewhile(bool, map(library().fd_isa, count()))]


def chosen_isa() -> str:
    """The best instruction set, or the lower one that FOREDRAFT_ISA names."""
    available = available_isas()
    wanted = os.environ.get("FOREDRAFT_ISA", "").strip().lower() or available[-1]
    if wanted not in available:
        raise InputError(f"FOREDRAFT_ISA is {wanted!r}, but this CPU runs only {', '.join(available)}")
    return wanted


def default_threads() -> int:
    """The cores that this process may really use: torch's count (physical cores, OMP_NUM_THREADS or
    `torch.set_num_threads`), within its CPU affinity and any container's quota."""
    limits = [torch.get_num_threads(), _quota()]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    return max(int(min(limits)), 1)


def _quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """The tightest CPU quota of this process's control group and those above it, in cores."""

    def read(*paths: Path) -> list[str]:
        try:
            return [word for path in paths for word in path.read_text().split()]
        except OSError:
            return []

    group = Path(next((line[4:] for line in read(membership) if line.startswith("0::/")), ""))
    quotas = [read(root / folder / "cpu.max") for folder in (group, *group.parents)]
    quotas.append(read(root / "cpu/cpu.cfs_quota_us", root / "cpu/cpu.cfs_period_us"))  # version 1
    return min((int(q[0]) / int(q[1]) for q in quotas if len(q) == 2 and q[0].isdigit()), default=math.inf)
