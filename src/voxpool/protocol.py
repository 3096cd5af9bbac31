"""The messages between the pool and a worker: typed msgpack over one ZMQ pair, and nothing pickled."""

from typing import Literal

import msgspec

from voxpool import errors
from voxpool.hardware import Backend
from voxpool.request import SequenceRequest


class Launch(msgspec.Struct):
    """A worker's command line."""

    address: str
    folder: str
    device: str
    workers_on_device: int
    config: str  # an EngineConfig as JSON
    is_restart: bool = False


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Submit(Message):
    id: int
    request: SequenceRequest
    credit: int  # the sequence pauses when it has drawn this many patches
    adapter: int | None = None
    generated: bytes = b""  # the patches that an earlier worker drew


class Credit(Message):
    """The reader has caught up. A look-ahead sequence becomes an ordinary one."""

    id: int
    credit: int


class Cancel(Message):
    id: int


class EncodeAudio(Message):
    id: int
    samples: bytes  # float32 at the encoder's rate, in whole patches


class LoadAdapter(Message):
    id: int
    adapter: int
    file_name: str
    weights: bytes
    alpha: float | None  # None: the same as the rank


class DropAdapter(Message):
    adapter: int


class ErrorReport(msgspec.Struct, array_like=True):
    kind: str
    message: str

    @classmethod
    def of(cls, error: BaseException) -> "ErrorReport":
        message = str(error) if isinstance(error, errors.VoxpoolError) else f"{type(error).__name__}: {error}"
        return cls(type(error).__name__, message.encode(errors="backslashreplace").decode())  # a path may not be UTF-8

    def error(self) -> Exception:
        known = (errors.CheckpointError, errors.ConfigError, errors.InvalidRequestError)
        return next((kind for kind in known if kind.__name__ == self.kind), errors.WorkerDiedError)(self.message)


class Starting(Message):
    stage: str


class Ready(Message):
    backend: Backend
    max_positions: int  # of one sequence


class Crashed(Message):
    report: ErrorReport


class Reply(Message):
    id: int
    result: bytes | ErrorReport


class Load(msgspec.Struct, array_like=True):
    running: int = 0
    waiting: int = 0
    pages_used: int = 0
    pages_total: int = 0
    prefix_cache_hits: int = 0  # positions that were not computed again
    prompt_cache_hits: int = 0  # patches that were not encoded again
    preemptions: int = 0
    stalls: int = 0  # streams that fell behind real time


Outcome = Literal["more", "stop", "length", "not finite", "silent"]


class Step(Message):
    """One patch for each of `ids`. A second frame holds their audio, as float32 `[rows, samples]`.

    An idle worker sends an empty one twice a second, as its sign of life.
    """

    load: Load
    ids: list[int] = []
    outcomes: list[Outcome] = []
    patches: list[bytes] = []


Command = Submit | Credit | Cancel | EncodeAudio | LoadAdapter | DropAdapter
Event = Starting | Ready | Crashed | Reply | Step

encode = msgspec.msgpack.encode
decode_command = msgspec.msgpack.Decoder(Command).decode
decode_event = msgspec.msgpack.Decoder(Event).decode
