"""Compiling kernels on all cores. One at a time, they would take most of a cold start.

Triton's front end holds Python's lock, so what is left of a cold start grows with the kernels' number and length.
"""

import contextvars
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from typing import Any

import triton
from triton.runtime.cache import triton_key

from voxpool.system.machine import count_cores


@cache
def prepare_triton() -> list[Future[Any]]:
    """Begin, once and in threads, what Triton does before its first kernel, and return those tasks.

    It hashes its own library, and builds its driver's C module.
    """
    threads = ThreadPoolExecutor(2)
    tasks: list[Future[Any]] = [threads.submit(triton_key), threads.submit(lambda: triton.runtime.driver.active)]
    threads.shutdown(wait=False)
    return tasks


def _wait_for(kernel: Any) -> Any:
    """Return a kernel once it is compiled. One that this process has used before comes without a future."""
    return kernel.result() if hasattr(kernel, "result") else kernel


def _variant_of(argument: Any) -> object:
    """Return what in a launch's argument can change its kernel: an integer's value, a tensor's dtype, or None."""
    return argument if isinstance(argument, int) else getattr(argument, "dtype", None)


class Compiler:
    """Collects the kernels that some launches would need, and compiles them on a pool of threads."""

    def __init__(self) -> None:
        wait(prepare_triton())  # Whatever failed there fails again at the first kernel, and is raised then.
        self._threads = ThreadPoolExecutor(min(16, count_cores()))
        self._kernels: dict[object, Any] = {}
        # Leaving this mode would wait for the threads, so it stays on, in a context that nothing else runs in.
        self._context = contextvars.Context()
        self._context.run(triton.AsyncCompileMode(self._threads).__enter__)

    def add(self, kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]) -> None:
        """Begin to compile the kernel that this launch needs, unless an earlier launch was like it."""
        # Most launches repeat an earlier layer's, which is far quicker to see here than for Triton.
        key = (id(kernel), *map(_variant_of, args), *map(_variant_of, options.values()))
        if key not in self._kernels:
            self._kernels[key] = self._context.run(kernel.warmup, *args, grid=grid, **options)

    def compiled(self) -> list[Any]:
        """Wait for all kernels, and return each once."""
        return list(set(map(_wait_for, self._kernels.values())))

    def load(self) -> None:
        """Wait for all kernels, build the C modules that launch them, and load both. None can be added afterwards."""
        launcher = triton.runtime.driver.active.launcher_cls
        first_of_signature: dict[str, Any] = {}

        def build_launcher(pending: Any) -> None:
            """Build a kernel's launcher, unless another kernel has its signature, and so shares one with it."""
            kernel = _wait_for(pending)
            first = first_of_signature.setdefault(str(kernel.src.signature), kernel)
            if first is kernel:
                launcher(kernel.src, kernel.metadata)

        # The threads only fill the disk cache. All launchers are C modules of one name, which Python reloads into one
        # object, so of two threads that load at once, one can get the other's.
        with self._threads:
            list(self._threads.map(build_launcher, dict.fromkeys(self._kernels.values())))
        for kernel in self.compiled():
            _ = kernel.run  # Reading this loads the kernel and its launcher.
