"""What the machine gives this process: cores, memory, priority, open files and GPUs."""

import contextlib
import ctypes
import math
import os
import sys
from pathlib import Path

if sys.platform != "win32":
    import resource

_CPU_LIMIT_FILE = Path("/sys/fs/cgroup/cpu.max")
_CUDA_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_MACOS_MAX_OPEN_FILES = 10240
_WINDOWS_PRIORITY_BELOW_NORMAL = -1


def count_cores() -> int:
    """Return how many cores this process can keep busy: those that it may run on, within its container's limit."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    else:
        cores = len(os.sched_getaffinity(0))
        with contextlib.suppress(OSError, ValueError):  # With no limit, the file is missing or its quota is "max".
            quota, period = map(int, _CPU_LIMIT_FILE.read_text("ascii").split())
            cores = min(cores, math.ceil(quota / period))
        return cores


def count_gpus() -> int:
    """Count NVIDIA's GPUs without importing torch.

    This starts CUDA's driver in this process, after which a fork of it cannot use CUDA.
    """
    try:
        driver = ctypes.CDLL(_CUDA_DRIVER)
    except OSError:
        return 0
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


def release_freed_memory() -> None:
    """On Linux, give back to the system what this process has freed between blocks that are still in use.

    glibc keeps that memory, which after loading a model can be as much again as its int8 weights.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)


def lower_thread_priority() -> None:
    """Let the calling thread give way to the process's other threads. On macOS this does nothing."""
    if sys.platform == "linux":
        os.nice(5)  # On Linux this applies to one thread.
    elif sys.platform == "win32":
        kernel = ctypes.WinDLL("kernel32")
        kernel.GetCurrentThread.restype = ctypes.c_void_p
        kernel.SetThreadPriority(ctypes.c_void_p(kernel.GetCurrentThread()), _WINDOWS_PRIORITY_BELOW_NORMAL)


def raise_file_limit() -> None:
    """Allow this process as many open files as it may have. The usual 1,024 is less than one GPU's listeners."""
    if sys.platform != "win32":
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        # macOS states a hard limit that it then refuses.
        most = max(soft, min(hard, _MACOS_MAX_OPEN_FILES)) if sys.platform == "darwin" else hard
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))


def file_limit() -> int | None:
    """Return how many files and sockets this process may have open, or None if there is no limit."""
    if sys.platform == "win32":
        return None
    else:
        soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return None if soft == resource.RLIM_INFINITY else soft
