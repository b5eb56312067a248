"""Compiling CUDA C++ to PTX, with the NVRTC that JAX's CUDA packages install."""

import ctypes
import ctypes.util
import functools
import pathlib
import re
import sys

HEADERS = pathlib.Path(__file__).with_name("device")

# Groups of one warp take different branches, which is safe only from Volta on.
_OLDEST_GPU = 70
# Without fused multiply-adds, every operation rounds as IEEE 754 says, and so as it does on a CPU.
_OPTIONS = "--std=c++17", "--fmad=false", f"--include-path={HEADERS}"
# A driver refuses PTX that claims a later version than its own. This one is CUDA 12.0's.
_PTX_VERSION = "8.0"


@functools.cache
def library() -> ctypes.CDLL:
    """NVRTC, from NVIDIA's wheels, or else from the system.

    Raises:
        OSError: If there is none.
    """
    folders = (pathlib.Path(x, "nvidia") for x in sys.path)
    in_wheels = (path for x in folders for path in sorted(x.glob("*/lib/libnvrtc.so.*")))
    return ctypes.CDLL(
        str(next(in_wheels, 0) or ctypes.util.find_library("nvrtc") or "libnvrtc.so")
    )


@functools.cache
def oldest_gpu() -> int:
    """The compute capability that the PTX is for, such as 75. It runs on all later ones."""
    count = ctypes.c_int()
    library().nvrtcGetNumSupportedArchs(ctypes.byref(count))
    supported = (ctypes.c_int * count.value)()
    library().nvrtcGetSupportedArchs(supported)
    return min(x for x in supported if x >= _OLDEST_GPU)


@functools.lru_cache(maxsize=256)
def to_ptx(source: str) -> str:
    """The source may include the files in `HEADERS`.

    Raises:
        RuntimeError: If it does not compile.
    """
    nvrtc, program = library(), ctypes.c_void_p()
    options = [x.encode() for x in (f"--gpu-architecture=compute_{oldest_gpu()}", *_OPTIONS)]

    def text(kind: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer)
        return buffer.value.decode()

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        array = (ctypes.c_char_p * len(options))(*options)
        if status := nvrtc.nvrtcCompileProgram(program, len(options), array):
            raise RuntimeError(f"NVRTC failed with status {status}: {text('ProgramLog')}")
        return re.sub(r"^\.version \S+", f".version {_PTX_VERSION}", text("PTX"), flags=re.M)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
