"""The event loop that serves many connections best on each system."""

import asyncio
import sys
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

if sys.platform == "win32":
    # ERROR_NETNAME_DELETED, ERROR_CONNECTION_ABORTED, WSAECONNABORTED, WSAECONNRESET and WSAENOTCONN.
    _CLIENT_HAS_GONE = (64, 1236, 10053, 10054, 10057)

    class _Proactor(asyncio.IocpProactor):
        """Windows' default way of waiting for sockets, with one fault mended.

        If a client resets its connection before it has been accepted, asyncio closes the listening socket for good.
        """

        def accept(self, listener: Any) -> Any:
            """Return a future for the next connection whose client is still there."""
            return asyncio.ensure_future(self._accept_next(listener))

        async def _accept_next(self, listener: Any) -> Any:
            """Return the next connection whose client is still there."""
            while True:
                try:
                    return await super().accept(listener)
                except OSError as error:
                    if error.winerror not in _CLIENT_HAS_GONE:
                        raise

    def run(main: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine in a new proactor loop. Windows' selector loop would stop at 512 sockets."""
        loop = asyncio.ProactorEventLoop(_Proactor())
        try:
            return loop.run_until_complete(main)
        finally:
            loop.run_until_complete(_cancel_other_tasks())
            loop.close()

    async def _cancel_other_tasks() -> None:
        """Cancel the tasks that are left, and wait until they have ended."""
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

else:
    import uvloop

    def run(main: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine as `asyncio.run` does, on uvloop."""
        return uvloop.run(main)
