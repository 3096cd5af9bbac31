"""The protocols that clients speak. Each is a folder with its routes, schemas, error shape and way of taking a key.

A protocol turns its body into a `SpeechRequest`, and events into its own messages. Scopes, limits and usage lie below
it, in `server.speaking` and `server.voices`.
"""

import importlib
import json
import pkgutil
from functools import cache

from starlette.responses import Response

from voxpool.server.client import Client
from voxpool.server.failures import Failure
from voxpool.server.protocols.protocol import Protocol


@cache
def all_protocols() -> list[Protocol]:
    """Return the `PROTOCOL` of each folder here, in the order of their ranks."""
    names = [module.name for module in pkgutil.iter_modules(__path__) if module.ispkg]
    protocols = [importlib.import_module(f"{__name__}.{name}").PROTOCOL for name in names]
    return sorted(protocols, key=lambda protocol: protocol.rank)


def protocol_of(client: Client) -> Protocol:
    """Return the first protocol that claims a request. The native one claims all that are left."""
    return next(protocol for protocol in all_protocols() if protocol.claims(client))


def failure_response(failure: Failure, client: Client) -> Response:
    """Return an error in the shape of the request's protocol, which may also change its status."""
    status, body = protocol_of(client).error_answer(failure, client)
    headers = dict(failure.headers or {})
    if failure.retry_after:
        headers["Retry-After"] = str(failure.retry_after)
    return Response(json.dumps(body), status, headers, "application/json")  # As ASCII, it can carry any text.
