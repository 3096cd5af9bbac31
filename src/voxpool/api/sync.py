"""The engine for programs that block: `AsyncVoxCPM`, on a loop in a thread of its own."""

import asyncio
import concurrent.futures
import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Generator
from pathlib import Path
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar

from voxpool.api.asynchronous import AsyncVoxCPM
from voxpool.api.stream import AsyncSpeech, SpeechDetails
from voxpool.audio import Samples
from voxpool.errors import WorkerDiedError
from voxpool.speech.engine import check_same_process
from voxpool.system.signals import wait_for_result

P = ParamSpec("P")
R = TypeVar("R")


class _LoopThread:
    """An event loop in a thread of its own, on which any other thread can run a coroutine."""

    def __init__(self) -> None:
        self._closed = False
        self._lock = threading.RLock()  # A garbage collection may close a stream while this thread holds it.
        self._pid = os.getpid()
        self._started = threading.Event()
        # When it ends, `asyncio.run` cancels what is left, and the pool then ends its workers.
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), name="voxpool-loop", daemon=True)
        self._thread.start()
        self._started.wait()

    async def _serve(self) -> None:
        """Keep the loop running until `close`."""
        self._loop = asyncio.get_running_loop()
        self._closing = asyncio.Event()
        self._started.set()
        await self._closing.wait()

    @property
    def is_current(self) -> bool:
        """True on the loop's own thread. A program's code gets there in an async text, or by a garbage collection."""
        return threading.current_thread() is self._thread

    def run(self, call: Callable[[], Awaitable[R]]) -> R:
        """Make a call on the loop, and wait for its result. Ctrl-C cancels it.

        It raises a `WorkerDiedError` after `close`, if `close` cuts the call short, in a forked process, and on the
        loop's own thread, which would wait for ever.
        """

        async def run_on_loop() -> R:
            return await call()

        check_same_process(self._pid)
        if self.is_current:
            raise WorkerDiedError("An async text runs on the engine's own thread, and so cannot call the engine.")
        with self._lock:
            if self._closed:
                raise WorkerDiedError("The engine was stopped.")
            future = asyncio.run_coroutine_threadsafe(run_on_loop(), self._loop)
        try:
            return wait_for_result(future)
        except concurrent.futures.CancelledError:
            raise WorkerDiedError("The engine was stopped.") from None
        finally:
            with contextlib.suppress(RuntimeError):  # The loop may be closed by now.
                future.cancel()

    def close(self) -> None:
        """Cancel all that runs on the loop, and wait for its thread to end, unless this is that thread."""
        with self._lock:
            if not self._closed:
                self._closed = True
                self._loop.call_soon_threadsafe(self._closing.set)
        if not self.is_current:
            self._thread.join()


class Speech(SpeechDetails, Generator[Samples, None, None]):
    """An `AsyncSpeech` whose reads block."""

    def __init__(self, engine: "SyncVoxCPM", stream: AsyncSpeech) -> None:
        super().__init__(stream.seed, stream._timeline)
        self._engine = engine  # The engine stops when nothing refers to it any more.
        self._stream = stream

    def to_array(self) -> Samples:
        """Return all the audio that has not been read yet, up to the end or to a close."""
        return self._engine._thread.run(self._stream.to_array)

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        sample_rate: int | None = None,
        loudness: float | None = None,
        preset: Literal["acx"] | None = None,
        bitrate: int | None = None,
        format: str | None = None,
    ) -> list[Path]:
        """Write the audio that has not been read yet, as `AsyncSpeech.save` does."""
        return self._engine._thread.run(
            lambda: self._stream.save(
                path, sample_rate=sample_rate, loudness=loudness, preset=preset, bitrate=bitrate, format=format
            )
        )

    def send(self, value: None) -> Samples:
        """Read the next chunk."""
        try:
            chunk: Samples = self._engine._thread.run(self._stream.__anext__)
        except StopAsyncIteration:
            raise StopIteration from None
        return chunk

    def throw(self, error: Any, *_: Any) -> Samples:
        """End the stream with an error."""
        self.close()
        raise error

    def close(self) -> None:
        """Cancel what is left of the speech. For a thread that is reading it, the stream ends there, with no error."""
        if self._engine._thread.is_current:
            self._closing = asyncio.ensure_future(self._stream.aclose())
            return
        with contextlib.suppress(WorkerDiedError):  # A stopped engine has nothing left to cancel.
            self._engine._thread.run(self._stream.aclose)


def _blocking(method: Callable[Concatenate[AsyncVoxCPM, P], Awaitable[R]]) -> Callable[Concatenate["SyncVoxCPM", P], R]:
    """Make a method that blocks out of a coroutine method of `AsyncVoxCPM`."""

    @functools.wraps(method)
    def call(self: "SyncVoxCPM", /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._thread.run(lambda: method(self._engine, *args, **kwargs))

    return call


def _streaming(
    method: Callable[Concatenate[AsyncVoxCPM, P], AsyncSpeech],
) -> Callable[Concatenate["SyncVoxCPM", P], Speech]:
    """Make a method that returns a `Speech` out of one that returns an `AsyncSpeech`."""

    @functools.wraps(method)
    def call(self: "SyncVoxCPM", /, *args: P.args, **kwargs: P.kwargs) -> Speech:
        return Speech(self, method(self._engine, *args, **kwargs))

    return call


class SyncVoxCPM:
    """The methods of `AsyncVoxCPM`, for any number of threads. It is ready when its constructor returns."""

    def __init__(self, model: str | os.PathLike[str] = "demo", **settings: Any) -> None:
        async def start() -> AsyncVoxCPM:
            return await AsyncVoxCPM(model, **settings).__aenter__()

        self._thread = _LoopThread()
        weakref.finalize(self, self._thread.close)  # This runs at exit too.
        try:
            self._engine = self._thread.run(start)
        except BaseException:
            self._thread.close()
            raise

    def __enter__(self) -> "SyncVoxCPM":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """End all streams and workers. Calling it again does nothing."""
        with contextlib.suppress(WorkerDiedError):
            self._thread.run(self._engine.stop)
        self._thread.close()

    generate = _streaming(AsyncVoxCPM.generate)
    batch = _blocking(AsyncVoxCPM.batch)
    dub = _blocking(AsyncVoxCPM.dub)
    wait_for_ready = _blocking(AsyncVoxCPM.wait_for_ready)
    stats = _blocking(AsyncVoxCPM.stats)
    get_model_info = _blocking(AsyncVoxCPM.get_model_info)
    encode_latents = _blocking(AsyncVoxCPM.encode_latents)
    add_prompt = _blocking(AsyncVoxCPM.add_prompt)
    remove_prompt = _blocking(AsyncVoxCPM.remove_prompt)
    add_voice = _blocking(AsyncVoxCPM.add_voice)
    list_voices = _blocking(AsyncVoxCPM.list_voices)
    remove_voice = _blocking(AsyncVoxCPM.remove_voice)
    register_lora = _blocking(AsyncVoxCPM.register_lora)
    unregister_lora = _blocking(AsyncVoxCPM.unregister_lora)
    list_loras = _blocking(AsyncVoxCPM.list_loras)
