"""What an exception means for a client. Each protocol gives that its own shape."""

import errno
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from voxpool.errors import (
    ForbiddenError,
    InvalidRequestError,
    NumericalError,
    OverloadedError,
    UnknownVoiceError,
    VoiceExistsError,
    WorkerDiedError,
)
from voxpool.system.files import DiskFullError

CLIENT_LEFT = 499  # The status in the log and the metrics of a request whose client did not wait for its answer.

_MAX_PROBLEMS = 10
_MAX_NAME_LENGTH = 80
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_CODES = {
    401: "invalid_api_key",
    403: "origin_not_allowed",
    404: "not_found",
    408: "request_timeout",
    409: "already_exists",
    413: "request_too_large",
    429: "rate_limit_exceeded",
    503: "unavailable",
}


class UnavailableError(OverloadedError):
    """The server is loading, shutting down or without a worker. As with overload, the client should try again."""


class RateLimitError(OverloadedError):
    """A key is at a limit that will lift in `retry_after` seconds."""

    def __init__(self, message: str, retry_after: int) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class QuotaError(RateLimitError):
    """A key has too few of its month's characters left."""


class ResponseAborted(Exception):
    """Makes the ASGI server close the connection in mid-response, so that no client takes the part for the whole."""


@dataclass(frozen=True)
class Failure:
    """An error as a client may see it. It holds no path of the server's, and no reference to the request."""

    status: int
    message: str
    param: str | None = None  # The field at fault.
    headers: Mapping[str, str] | None = None
    retry_after: int | None = None  # In seconds.
    problems: list[dict[str, Any]] = field(default_factory=list)  # Each way in which a body broke its schema.
    is_servers_fault: bool = False
    own_code: str | None = None  # For a status that has several causes.

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        """Return the failure that an exception stands for. An unexpected one is a 500 that hides its message."""
        if _is_for_lack_of_room(error):
            return cls(507, "The server has no room to store this.", is_servers_fault=True)
        match error:
            case HTTPException(__cause__=OverloadedError() | OSError() as cause):  # It was raised in reading a body.
                return cls.of(cause)
            case HTTPException():
                return cls(error.status_code, error.detail, headers=error.headers)
            case RequestValidationError() | ValidationError():
                return cls._of_problems(error.errors())
            case QuotaError():
                return cls(429, str(error), retry_after=error.retry_after, own_code="quota_exceeded")
            case RateLimitError():
                return cls(429, str(error), retry_after=error.retry_after)
            case UnavailableError():
                return cls(503, str(error), retry_after=1)
            case OverloadedError():
                return cls(429, str(error), retry_after=1)
            case WorkerDiedError():
                return cls(503, str(error), retry_after=1, is_servers_fault=True)
            case ForbiddenError():
                return cls(403, str(error), own_code="permission_denied")
            case VoiceExistsError():
                return cls(409, str(error), "name")
            case UnknownVoiceError():
                return cls(400, str(error), "voice")
            case InvalidRequestError():
                return cls(400, str(error))
            case NumericalError():
                return cls(500, str(error), is_servers_fault=True)
            case _:
                return cls(500, "The server failed. Its log has the cause.", is_servers_fault=True)

    @classmethod
    def _of_problems(cls, errors: Sequence[Mapping[str, Any]]) -> "Failure":
        """Say the first ten ways in which a body broke its schema, without its values, which can be huge or private."""
        problems = [_problem(error) for error in errors[:_MAX_PROBLEMS]]
        message = "; ".join(map(_sentence, problems))
        return cls(422, message, _field_of(problems[0]), problems=problems)

    @property
    def is_unknown_voice(self) -> bool:
        """True if the request named a voice that does not exist."""
        return self.param == "voice" and not self.problems

    @property
    def code(self) -> str:
        """A word for the cause that a program can test."""
        return self.own_code or _CODES.get(self.status, "invalid_request" if self.status < 500 else "server_error")


def outcome_of(status: int) -> str:
    """Return the word that the log and the usage file have for an HTTP status."""
    if status < 400:
        return "ok"
    if status == CLIENT_LEFT:
        return "cancelled"
    return "refused" if status < 500 else "failed"


def _is_for_lack_of_room(error: BaseException | None) -> bool:
    """True if the error, or one that caused it, is a full disk."""
    while error is not None:
        if isinstance(error, DiskFullError) or (isinstance(error, OSError) and error.errno in _NO_ROOM):
            return True
        error = error.__cause__
    return False


def _problem(error: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the place, the message and the type of one of pydantic's errors, and make the message plain."""
    place = [part[:_MAX_NAME_LENGTH] if isinstance(part, str) else part for part in error["loc"]]
    message = error["msg"].removeprefix("Value error, ")
    if place == ["body"] and error["type"] != "value_error":
        message = "The body must be a JSON object, sent with Content-Type: application/json"
    elif error["type"] == "json_invalid":
        message = f"JSON decode error: {error['ctx']['error']}"
    return {"loc": place, "msg": message, "type": error["type"]}


def _field_of(problem: Mapping[str, Any]) -> str | None:
    """Return the top-level field or the parameter that a problem is in, or None if it is about the whole body."""
    return next((part for part in problem["loc"] if isinstance(part, str) and part not in ("body", "query")), None)


def _sentence(problem: Mapping[str, Any]) -> str:
    """Return a problem's message after its field's name. A field that is missing from an inner object is named too."""
    name = _field_of(problem)
    if name is None:
        return str(problem["msg"])
    if problem["type"] == "missing" and problem["loc"][-1] != name:
        name = f"{name}.{problem['loc'][-1]}"
    return f"{name}: {problem['msg']}"
