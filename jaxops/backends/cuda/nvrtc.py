"""Compiling CUDA C++ to PTX, with the NVRTC that JAX's CUDA packages install."""

import ctypes
import functools
import pathlib
import re
import sys

HEADERS = pathlib.Path(__file__).with_name("device")

# Either version serves either of JAX's CUDA packages. CUDA 13 has dropped compute capability 7.0.
_NAMES = "libnvrtc.so.12", "libnvrtc.so.13", "libnvrtc.so"
# Groups of one warp take different branches, which is safe only from Volta on.
_OLDEST_GPU = 70
# Without fused multiply-adds, every operation rounds as IEEE 754 says, and so as it does on a CPU.
_OPTIONS = "--std=c++17", "--fmad=false", f"--include-path={HEADERS}"
# A driver refuses PTX that claims a later version than its own. This one is CUDA 12.0's.
_PTX_VERSION = "8.0"


@functools.cache
def library() -> ctypes.CDLL:
    """NVRTC, from NVIDIA's wheels, or else from the system's library path.

    Raises:
        OSError: If there is none.
    """
    errors = []
    for name in _NAMES:
        in_wheels = (x for y in sys.path for x in pathlib.Path(y).glob(f"nvidia/*/lib/{name}"))
        path = next(in_wheels, None)
        try:
            # NVRTC opens this library by name, and in some wheels does not look beside itself.
            for builtins in path.parent.glob("libnvrtc-builtins.so.*") if path else ():
                ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(path or name))
        except OSError as error:
            errors.append(str(error))
    raise OSError("; ".join(errors))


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
