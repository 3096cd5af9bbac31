"""One of several front ends. `node` starts this module, with the listening socket and the shared counters."""

import asyncio
import itertools
import logging
import os
import socket

import zmq
from prometheus_client.registry import Collector

from voxpool.errors import VoxpoolError
from voxpool.messages import protocol
from voxpool.messages.counters import SharedCounters
from voxpool.pool.calls import Calls
from voxpool.pool.router import Router
from voxpool.server.accounts.keyring import Keyring
from voxpool.server.metrics import Metrics
from voxpool.server.process.launch import configure_logging
from voxpool.server.process.node import FrontEndLaunch
from voxpool.server.process.totals import CountsCollector, decode_counts, encode_counts, read_counts
from voxpool.server.service import Service
from voxpool.server.settings import Settings
from voxpool.server.transport.draining import DrainingServer
from voxpool.system import event_loop
from voxpool.system.children import HEARTBEAT, join_parent
from voxpool.system.sockets import Channel
from voxpool.text.lexicon import Lexicon

_HEARTBEAT_SECONDS = 0.5
_LAST_WORDS_SECONDS = 10.0


class _FrontEnd:
    """An HTTP server whose workers belong to another process, the supervisor."""

    def __init__(self, supervisor: "zmq.Socket[bytes]", launch: FrontEndLaunch) -> None:
        settings = Settings(**launch.settings)
        configure_logging(settings)
        counters = SharedCounters.open(launch.counters)
        self._listener = socket.socket(fileno=launch.listener)
        self._supervisor = Channel(supervisor, self._receive)
        self._router = Router(settings.engine_config(), counters, launch.index, launch.serial, self._send)
        self._scrapes = Calls(self._send)
        self._scrape_ids = itertools.count()  # These cannot meet the router's ids, which begin far higher.
        self._metrics = Metrics(self._total_metrics)
        self._service = Service(
            settings,
            self._router,
            metrics=self._metrics,
            keys=Keyring(settings.api_key, settings.keys_file, launch.last_good_keys),
            lexicon=None if launch.lexicon is None else Lexicon(launch.lexicon),
            run_id=launch.run_id,
        )
        self._server = DrainingServer(self._service)

    async def serve(self) -> None:
        """Serve until the server has drained, and send the supervisor signs of life meanwhile.

        If the engine cannot start, the supervisor is told why.
        """
        self._send(protocol.Joined())
        serving = asyncio.create_task(self._server.serve([self._listener]))
        while not serving.done():
            self._supervisor.send(HEARTBEAT)
            await asyncio.wait([serving], timeout=_HEARTBEAT_SECONDS)
        serving.result()
        if isinstance(self._service.start_failure, VoxpoolError):
            self._send(protocol.Crashed(protocol.ErrorReport.of(self._service.start_failure)))
            await asyncio.sleep(_LAST_WORDS_SECONDS)  # The supervisor kills this process once it has read the report.

    def _send(self, message: protocol.Message) -> None:
        """Send a message to the supervisor."""
        self._supervisor.send(protocol.encode(message))

    def _receive(self, frames: list[zmq.Frame]) -> None:
        """Handle one message from the supervisor."""
        message = protocol.decode_from_parent(frames[0].buffer)
        match message:
            case protocol.Drain():
                self._server.drain()
            case protocol.GetMetrics():
                self._send(protocol.Reply(message.call, encode_counts(read_counts(self._metrics.counts))))
            case protocol.Roster():
                self._router.on_supervisor_message(message)
            case protocol.Reply():
                self._scrapes.on_reply(message)
                self._router.on_supervisor_message(message)

    async def _total_metrics(self) -> Collector:
        """Ask the supervisor for the sum of all front ends' metrics."""
        call = next(self._scrape_ids)
        return CountsCollector(decode_counts(await self._scrapes.start(call, protocol.GetMetrics(call))))


def main() -> None:
    """Run the front end until it has drained."""
    supervisor, launch = join_parent(FrontEndLaunch)

    async def serve() -> None:
        await _FrontEnd(supervisor, launch).serve()

    event_loop.run(serve())
    logging.shutdown()
    os._exit(0)  # This does not wait for threads that still encode for a client who has gone.


main()
