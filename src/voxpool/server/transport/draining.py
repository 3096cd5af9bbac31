"""uvicorn, with the shutdown that long streams of audio need."""

import asyncio
import gc
import logging
import socket
import sys
import time
from functools import partial
from types import FrameType
from typing import Any, cast

import uvicorn

from voxpool.server.app import build_app
from voxpool.server.service import Service
from voxpool.server.transport.connections import Connection, ConnectionTable

logger = logging.getLogger("voxpool")

BACKLOG = 4096  # Connections that wait to be accepted.

_PONG_DELAY_SECONDS = 20  # A ping reaches its client behind the audio that is on its way.
_POLL_SECONDS = 0.1
_OBJECTS_BETWEEN_COLLECTIONS = 10_000  # At Python's 700, a few new requests set off a search that finds nothing.


class DrainingServer(uvicorn.Server):
    """On a signal it keeps listening, with `/ready` failing, until the live streams end. A second signal stops it."""

    def __init__(self, service: Service) -> None:
        timeout = service.settings.client_timeout
        config = uvicorn.Config(
            build_app(service),
            http=cast(Any, partial(Connection, ConnectionTable(timeout))),
            log_config=None,
            access_log=False,
            server_header=False,
            lifespan="on",
            backlog=BACKLOG,
            ws_max_size=service.settings.max_body_bytes,
            ws_ping_interval=min(20, timeout),
            ws_ping_timeout=timeout + _PONG_DELAY_SECONDS,
            ws_per_message_deflate=False,  # Audio does not compress.
            timeout_keep_alive=75,  # Load balancers must give an idle connection up first, or they meet resets.
            timeout_graceful_shutdown=2,
        )
        super().__init__(config)
        self._service = service

    def drain(self) -> None:
        """Begin to drain, or stop at once if that has begun."""
        self.should_exit = self._service.draining
        self._service.draining = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Drain on a signal, where uvicorn would stop listening."""
        self.drain()

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        """Serve until the server has drained, or the model has failed to start.

        This also tunes the whole process's garbage collector and thread switching.
        """
        sys.setswitchinterval(0.001)  # The event loop waits this long for a busy thread, after each system call.
        gc.freeze()  # A full collection over all that has been imported would hold every stream up.
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        stopping = asyncio.create_task(self._stop_when_drained())
        try:
            await super().serve(sockets)
        finally:
            stopping.cancel()

    async def _stop_when_drained(self) -> None:
        """Stop the server once a drain has finished or timed out, or once the model has failed to start."""
        service = self._service
        while not service.draining and service.start_failure is None:
            await asyncio.sleep(_POLL_SECONDS)
        if service.draining:
            logger.info("Shutting down once %d live requests have finished", service.num_live_requests)
            deadline = time.monotonic() + service.settings.drain_timeout
            while service.num_live_requests and time.monotonic() < deadline:
                await asyncio.sleep(_POLL_SECONDS)
        self.should_exit = True
