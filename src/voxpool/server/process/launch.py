"""`voxpool serve`: the listening socket, and one process behind it or several."""

import asyncio
import logging
import os
import socket

from voxpool.errors import ConfigError
from voxpool.pool.devices import expand_all, probe_machine
from voxpool.server.failures import ResponseAborted
from voxpool.server.process.node import Node
from voxpool.server.service import Service, check_needs, warn_of_exposure, warn_of_settings
from voxpool.server.settings import Settings
from voxpool.server.transport.draining import BACKLOG, DrainingServer
from voxpool.system import event_loop
from voxpool.system.logs import log_to_stderr
from voxpool.system.machine import count_cores, count_gpus, raise_file_limit
from voxpool.system.network import listen
from voxpool.system.processes import CAN_PASS_DESCRIPTORS

logger = logging.getLogger("voxpool")

_FRONT_ENDS_PER_GPU = 2


def configure_logging(settings: Settings) -> None:
    """Set up the log of a server's process, and pass its format on to child processes through the environment."""
    log_to_stderr(settings.log_format)
    os.environ["VOXPOOL_LOG_FORMAT"] = settings.log_format  # The workers write to the same stream.
    logger.setLevel(settings.log_level.upper())
    logging.getLogger("uvicorn.error").addFilter(_is_not_logged_yet)


def _is_not_logged_yet(record: logging.LogRecord) -> bool:
    """False for uvicorn's record of an aborted response, which has been logged already with its cause."""
    return not (record.exc_info and isinstance(record.exc_info[1], ResponseAborted))


def serve(settings: Settings) -> None:
    """Serve until a signal comes. If the model cannot start, raise the reason."""
    configure_logging(settings)
    check_needs(settings)
    raise_file_limit()
    with _listen(settings) as listener:
        host, port = listener.getsockname()[:2]
        logger.info("Listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        devices = _find_gpus(settings.devices)
        num_front_ends = _count_front_ends(settings, devices)
        if num_front_ends == 1:
            service = Service(settings)
            service.warn_if_exposed(host)
            event_loop.run(DrainingServer(service).serve([listener]))
            if service.start_failure is not None:
                raise service.start_failure
        else:
            warn_of_settings(settings)
            warn_of_exposure(settings, host)
            asyncio.run(_supervise(settings, devices, num_front_ends, listener))


def default_front_ends(devices: list[str], cores: int) -> int:
    """Return how many front ends suit a machine: two for each GPU, if it has the cores for them.

    Each worker gets a core, and a third of the others are left for encoding and for normalising text.
    """
    gpus = len([device for device in devices if device not in ("cpu", "auto", "all")])
    return max(1, min(_FRONT_ENDS_PER_GPU * gpus, 2 * (cores - gpus) // 3))


def _count_front_ends(settings: Settings, devices: list[str]) -> int:
    """Return how many front ends to run. On Windows that is one, with a warning if more were asked for."""
    if CAN_PASS_DESCRIPTORS:
        return settings.frontends or default_front_ends(devices, count_cores())
    if settings.frontends and settings.frontends > 1:
        logger.warning("On Windows the server runs one front end, and not %d.", settings.frontends)
    return 1


def _find_gpus(devices: list[str]) -> list[str]:
    """Replace "all" with NVIDIA's GPUs and "auto" with the first of them, if the machine has any."""
    if devices not in (["auto"], ["all"]):
        return devices
    gpus = [f"cuda:{index}" for index in range(count_gpus())]
    if devices == ["auto"]:
        gpus = gpus[:1]
    return gpus or devices


async def _supervise(settings: Settings, devices: list[str], num_front_ends: int, listener: socket.socket) -> None:
    """Run several front ends, and the workers that they share."""
    if devices == ["all"]:
        devices = expand_all(await asyncio.to_thread(probe_machine))
    await Node(settings, devices, num_front_ends, listener).run()


def _listen(settings: Settings) -> socket.socket:
    """Open the server's port, or say why that failed."""
    try:
        return listen(settings.host, settings.port, BACKLOG, settings.client_timeout + 1)
    except OSError as error:
        raise ConfigError(f"Cannot listen on {settings.host} port {settings.port}: {error.strerror}") from None
