"""The seam between speech and the model: sequences go down, and patches of audio come up."""

import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from voxpool.checkpoint.adapter import AdapterFiles
from voxpool.checkpoint.config import ModelConfig
from voxpool.messages.counters import Admission, SharedCounters
from voxpool.messages.sequence import Priority, SequenceRequest
from voxpool.pool.stream import AdapterHandle, PatchStream


class Backend(ABC):
    """Whatever runs sequences for an `Engine`. The real one is a `Router` with worker processes behind it.

    Tests of the protocols use a fake one, which needs no model and no torch.
    """

    counters: SharedCounters
    index: int  # This process's column in the shared counters.
    max_positions: int  # The longest sequence. It is known once the backend is ready.

    @property
    @abstractmethod
    def on_cpu(self) -> bool:
        """True if every worker runs on the CPU. It is known once the backend is ready."""

    @property
    @abstractmethod
    def has_started(self) -> bool:
        """True once no worker is still starting for the first time."""

    @abstractmethod
    async def wait_for_model(self) -> tuple[Path, ModelConfig]:
        """Wait until the model's files are on disk, and return their folder and configuration."""

    @abstractmethod
    async def wait_for_ready(self) -> None:
        """Wait until sequences can be submitted, or raise the reason why they never can."""

    @abstractmethod
    async def catch_up(self) -> None:
        """Wait until every change that another front end has seen holds in this process too."""

    def cancel(self) -> None:  # noqa: B027
        """Begin to end the workers, if they belong to this backend."""

    async def stop(self) -> None:  # noqa: B027
        """End the workers, if they belong to this backend."""

    @abstractmethod
    def stats(self) -> list[dict[str, Any]]:
        """Return each worker's state and load."""

    @abstractmethod
    def admit(self, priority: Priority, caller: int) -> Admission:
        """Accept a whole request, or refuse it with an `OverloadedError`. Use the result in a `with` statement.

        Once the pool has ended, this raises `WorkerDiedError`.
        """

    @abstractmethod
    def submit(self, request: SequenceRequest, adapter: AdapterHandle | None = None) -> PatchStream:
        """Start a sequence. The caller must read the stream to its end, or cancel it.

        This never refuses for lack of room, so that a text that was admitted gets to its end. It does raise if the
        sequence could pass `max_positions`, or the pool has ended.
        """

    @abstractmethod
    async def encode_audio(self, samples: bytes) -> bytes:
        """Return the latents of float32 samples, which are at the encoder's rate and in whole patches."""

    @abstractmethod
    def adapter_versions(self) -> dict[str, str]:
        """Return the version of every registered adapter, by its name."""

    @abstractmethod
    def adapter(self, name: str) -> AdapterHandle:
        """Look an adapter up, or refuse an unknown name. The handle keeps it usable, even if the name is removed."""

    @abstractmethod
    async def add_adapter(
        self, name: str, source: AdapterFiles | str | os.PathLike[str], version: str = "", alpha: float | None = None
    ) -> None:
        """Load an adapter on every worker. With a `version`, it replaces any other version of that name.

        Without one, a name that is taken is refused. `source` is its path, or its files if they have been read. With a
        path, `alpha` overrides lora_config.json.
        """

    @abstractmethod
    async def remove_adapter(self, name: str) -> None:
        """Remove an adapter's name. Requests that are using it finish with it."""
