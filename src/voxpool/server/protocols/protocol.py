"""What a protocol's folder must provide."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from fastapi import APIRouter
from starlette.requests import HTTPConnection

from voxpool.server.client import Client
from voxpool.server.failures import Failure

KEY_SUBPROTOCOL = "bearer"  # A browser cannot set a WebSocket's headers, so it offers the subprotocols [bearer, key].


def standard_secret(connection: HTTPConnection) -> str:
    """Return the secret from where every protocol accepts it: a subprotocol, `X-API-Key` or `Authorization`."""
    offered = connection.scope.get("subprotocols", ())
    if len(offered) == 2 and offered[0] == KEY_SUBPROTOCOL:
        return str(offered[1])
    if "x-api-key" in connection.headers:
        return connection.headers["x-api-key"]
    scheme, _, secret = connection.headers.get("authorization", "").partition(" ")
    return secret if scheme.lower() == "bearer" else ""


@dataclass(frozen=True, kw_only=True)
class Protocol:
    """One way for clients to ask for speech. Each folder here has one, named `PROTOCOL`, and is found by itself."""

    routes: list[APIRouter]
    claims: Callable[[Client], bool]  # Whether a request is this protocol's, by its path and headers.
    rank: int = 0  # A protocol of a lower rank is asked first, and its routes are matched first.
    error_answer: Callable[[Failure, Client], tuple[int, dict[str, object]]]  # An error's status and JSON body.
    find_secret: Callable[[HTTPConnection], str] = standard_secret  # A request's key, or "" if it has none.
    late_key_routes: Collection[str] = ()  # WebSockets that may open with no key, and find one in their first message.
