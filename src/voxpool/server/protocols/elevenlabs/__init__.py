"""ElevenLabs' speech API, which its SDK and the ElevenLabs plugins of Pipecat and LiveKit speak."""

from starlette.requests import HTTPConnection

from voxpool.server.client import Client
from voxpool.server.protocols.elevenlabs import routes, sockets, voices
from voxpool.server.protocols.elevenlabs.schemas import KEY_HEADER, error_answer
from voxpool.server.protocols.protocol import Protocol, standard_secret


def _claims(client: Client) -> bool:
    """True for this protocol's paths, and for any other under /v1 that comes with its key header."""
    if client.path.startswith(("/v1/text-to-speech/", "/v1/voices", "/v2/")):
        return True
    return client.path.startswith("/v1/") and KEY_HEADER in client.headers


def _find_secret(connection: HTTPConnection) -> str:
    """Return the secret from ElevenLabs' header, or from where every protocol accepts it."""
    return connection.headers.get(KEY_HEADER) or standard_secret(connection)


PROTOCOL = Protocol(
    routes=[routes.routes, routes.model_routes, voices.routes, sockets.routes],
    claims=_claims,
    error_answer=error_answer,
    find_secret=_find_secret,
    late_key_routes=(sockets.SINGLE_ROUTE, sockets.MULTI_ROUTE),
)
