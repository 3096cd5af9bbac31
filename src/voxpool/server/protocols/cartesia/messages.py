"""The messages that Cartesia's WebSocket and its event stream both send, and its errors."""

import base64
from http import HTTPStatus

from voxpool.server.client import Client
from voxpool.server.failures import Failure
from voxpool.speech.events import Words

Message = dict[str, object]

_CHUNK_BYTES = 1 << 15  # Clients limit the size of a message or a line, some to 64 KiB.


def error_answer(failure: Failure, client: Client) -> tuple[int, Message]:
    """Return an error's status and body, in Cartesia's shape. A 422 becomes a 400."""
    status = 400 if failure.status == 422 else failure.status
    code = "voice_not_found" if failure.is_unknown_voice else failure.code
    title = HTTPStatus(status).phrase
    return status, {"error_code": code, "title": title, "message": failure.message, "request_id": client.request_id}


def message(kind: str, context_id: str | None, **fields: object) -> Message:
    """Return a message of this type, with the fields that every one has."""
    is_done = kind == "done"
    return {"type": kind, "context_id": context_id, "done": is_done, "status_code": 200 if is_done else 206, **fields}


def chunk_messages(audio: bytes, context_id: str | None, **fields: object) -> list[Message]:
    """Return the messages that carry this audio."""
    pieces = (audio[start : start + _CHUNK_BYTES] for start in range(0, len(audio), _CHUNK_BYTES))
    encoded = (base64.b64encode(piece).decode() for piece in pieces)
    return [message("chunk", context_id, data=data, step_time=0.0, **fields) for data in encoded]


def words_message(event: Words, context_id: str | None, shift: float = 0.0, **fields: object) -> Message:
    """Return the message that times these words, each `shift` seconds later than the event has it."""
    times = {
        "words": [word.text for word in event.words],
        "start": [round(shift + word.start, 3) for word in event.words],
        "end": [round(shift + word.end, 3) for word in event.words],
    }
    return message("timestamps", context_id, word_timestamps=times, word_timing=event.timing, **fields)


def error_message(failure: Failure, client: Client, context_id: str | None, *, done: bool) -> Message:
    """Return the message for a failure. `done` says that nothing follows it."""
    status, fields = error_answer(failure, client)
    if failure.retry_after:
        fields["retry_after"] = failure.retry_after
    return message("error", context_id, done=done, status_code=status, error=failure.message, **fields)
