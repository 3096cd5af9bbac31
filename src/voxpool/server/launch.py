"""Running the app under uvicorn, with the socket options and the shutdown that long audio streams need."""

import logging
import socket
import time
from contextlib import suppress
from types import FrameType

import uvicorn

from voxpool.errors import ConfigError
from voxpool.server.app import build_app
from voxpool.server.failures import ResponseAborted
from voxpool.server.service import Service
from voxpool.server.settings import Settings

logger = logging.getLogger("voxpool")


def configure_logging(settings: Settings) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logger.setLevel(settings.log_level.upper())
    logging.getLogger("uvicorn.error").addFilter(_is_news)


def _is_news(record: logging.LogRecord) -> bool:
    """An aborted response has been logged already, with its cause."""
    return not (record.exc_info and isinstance(record.exc_info[1], ResponseAborted))


class _DrainingServer(uvicorn.Server):
    """On a signal it keeps listening, with `/ready` failing, until the live streams end. A second one stops it."""

    def __init__(self, config: uvicorn.Config, service: Service) -> None:
        super().__init__(config)
        self._service = service
        self._deadline: float | None = None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.should_exit = self._service.draining
        self._service.draining = True

    async def on_tick(self, counter: int) -> bool:
        service = self._service
        if service.draining and self._deadline is None:
            self._deadline = time.monotonic() + service.settings.drain_timeout
            logger.info("Shutting down once %d live requests have finished", service.num_live_requests)
        drained = self._deadline is not None and (not service.num_live_requests or time.monotonic() > self._deadline)
        return await super().on_tick(counter) or drained or service.start_failure is not None


def serve(settings: Settings) -> None:
    """Serve until a signal comes. Raises what kept the model from starting."""
    configure_logging(settings)
    app = build_app(settings)
    service: Service = app.state.service
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        server_header=False,
        lifespan="on",
        ws_max_size=settings.max_body_bytes,
        ws_per_message_deflate=False,  # audio does not compress
        timeout_keep_alive=75,  # longer than load balancers keep idle connections, or they meet resets
        timeout_graceful_shutdown=2,
    )
    with _listen(settings) as listener:
        host, port = listener.getsockname()[:2]
        service.warn_if_exposed(host)
        logger.info("Listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        _DrainingServer(config, service).run([listener])
    if service.start_failure is not None:
        raise service.start_failure


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        raise ConfigError(f"Cannot listen on {settings.host} port {settings.port}: {error.strerror}") from None
    options = {  # connections inherit these
        "TCP_NODELAY": 1,
        # Or the kernel buffers minutes of speech, and a player that reads at its own pace looks stuck.
        "TCP_NOTSENT_LOWAT": 1 << 17,
        # uvicorn closes a connection only when its buffer has drained, which a dropped reader's never does.
        "TCP_USER_TIMEOUT": round(1000 * (settings.client_timeout + 1)),
    }
    for name, value in options.items():
        with suppress(AttributeError, OSError):  # not every system has them
            listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return listener
