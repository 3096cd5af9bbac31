"""wetext, in a process of its own: it holds the GIL while it works, which would stall every stream being served."""

import contextlib
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from voxpool.children import module_command
from voxpool.errors import VoxpoolError


class NumberReader:
    """Starts its process when first asked. Blocking, and safe to share between threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        self._closed = False
        # Its own thread, so that callers waiting their turn cannot fill the event loop's default executor.
        self.executor = ThreadPoolExecutor(1, thread_name_prefix="voxpool-numbers")

    def read(self, text: str, language: str) -> str:
        """`text` with its numbers in words."""
        with self._lock:
            reply = self._ask(text, language) or self._ask(text, language)  # the process may have died while idle
        if reply is None or "error" in reply:
            cause = reply["error"] if reply else "its process ended"
            raise VoxpoolError(f"Text normalisation failed: {cause}. Turn it off to speak the text as it is.")
        return reply["text"]

    def close(self) -> None:
        self._closed = True
        if process := self._process:
            process.kill()  # frees the lock, if a question is waiting for its answer
        with self._lock:
            self._end_process()
        self.executor.shutdown(wait=False)

    def _ask(self, text: str, language: str) -> dict[str, str] | None:
        if self._closed:
            return None
        if self._process is None:
            # It ends when its input does, so it dies with this process. In its own session, Ctrl-C does not reach it.
            self._process = subprocess.Popen(
                module_command(__name__),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
        assert self._process.stdin and self._process.stdout
        try:
            print(json.dumps([text, language]), file=self._process.stdin, flush=True)
            reply: dict[str, str] = json.loads(self._process.stdout.readline())
        except (OSError, ValueError):
            self._end_process()
            return None
        return reply

    def _end_process(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()
            process.wait()


def _answer(text: str, language: str) -> dict[str, str]:
    try:
        from wetext import Normalizer
    except ImportError as error:
        return {"error": f"wetext cannot be imported ({error})"}
    try:
        return {"text": Normalizer(lang=language, operator="tn").normalize(text) or text}
    except Exception:  # its grammar has no path for some text, and the model can still try the digits
        return {"text": text}


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError):
        for line in sys.stdin:
            print(json.dumps(_answer(*json.loads(line))), flush=True)
