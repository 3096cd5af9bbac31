"""A backend whose workers are supervised by the calling process."""

import asyncio
from functools import partial
from pathlib import Path

from voxpool.config import EngineConfig
from voxpool.pool.devices import expand_all, probe_machine
from voxpool.pool.router import Router
from voxpool.pool.supervisor import Supervisor

_ROUTER_SERIAL = 1


class LocalPool(Router):
    """A router together with the supervisor of its workers, as `from_pretrained` and a single front end use it."""

    def __init__(self, source: Path | str, config: EngineConfig, devices: list[str]) -> None:
        self._supervisor = Supervisor(source, config, devices)
        send = partial(self._supervisor.on_router_message, _ROUTER_SERIAL)
        super().__init__(config, self._supervisor.counters, 0, _ROUTER_SERIAL, send)
        self._supervisor.attach(_ROUTER_SERIAL, self.on_supervisor_message)

    @classmethod
    async def start(cls, source: Path | str, config: EngineConfig) -> "LocalPool":
        """Begin to start a worker on each device, for the model in a folder or on the hub."""
        devices = config.devices
        if devices == ["all"]:
            devices = expand_all(await asyncio.to_thread(probe_machine))
        return cls(source, config, devices)

    def cancel(self) -> None:
        """Begin to end the supervisor and its workers."""
        self._supervisor.cancel()

    async def stop(self) -> None:
        """End the supervisor and its workers."""
        await self._supervisor.stop()
