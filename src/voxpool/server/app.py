"""Putting the routes, the middleware and the engine's life together."""

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import BaseRoute

from voxpool import __version__
from voxpool.errors import VoxpoolError
from voxpool.server.client import Client
from voxpool.server.protocols import all_protocols, failure_response
from voxpool.server.routes import docs, playground, status, usage
from voxpool.server.service import Service
from voxpool.server.transport.middleware import Gate, Observer

_EXPOSED_HEADERS = """X-Audio-Sample-Rate X-Audio-Channels X-Audio-Encoding X-Seed X-Finish-Reason X-Doubt-Count
    X-Doubts X-Synthetic-Speech X-Request-Id X-Server-Request-Id Retry-After""".split()


def build_app(service: Service) -> FastAPI:
    """Return the ASGI app of a service, whose lifespan runs it."""
    settings = service.settings
    app = FastAPI(
        title="voxpool",
        version=__version__,
        description="Text-to-speech with VoxCPM. This page leaves out the WebSockets, which the manual describes.",
        lifespan=lambda _: service.running(),
        docs_url=None,
        redoc_url=None,
    )
    app.state.service = service
    app.router.routes += _all_routes()
    for kind in (HTTPException, RequestValidationError, VoxpoolError):
        app.add_exception_handler(kind, _answer_error)

    # The last one that is added is the outermost.
    app.add_middleware(Gate, service=service)
    if settings.allow_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allow_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=_EXPOSED_HEADERS,
        )
    paths = [getattr(route, "path", "") for route in app.routes]
    app.add_middleware(Observer, service=service, routes=paths)
    if settings.needs_key:
        _declare_bearer_keys(app.openapi())
    return app


def _all_routes() -> list[BaseRoute]:
    """Return the routes in the order in which they are tried, as one list: nested routers are slower to search.

    Posts to a fixed path come first, since nearly every request for speech is one.
    """
    routers = [router for protocol in all_protocols() for router in protocol.routes]
    routers += [status.routes, usage.routes, docs.routes, playground.routes]
    routes = [route for router in routers for route in router.routes]
    return sorted(routes, key=_is_post_to_fixed_path, reverse=True)


def _is_post_to_fixed_path(route: BaseRoute) -> bool:
    """True for a POST route with no parameter in its path."""
    return isinstance(route, APIRoute) and route.methods == {"POST"} and not route.param_convertors


async def _answer_error(request: Request, error: Exception) -> Response:
    """Answer an error that a route raised before its response began, and log it if it is the server's fault."""
    client = Client.of(request)
    return failure_response(client.failure_of(error), client)


def _declare_bearer_keys(spec: dict[str, Any]) -> None:
    """Say in the OpenAPI description that routes need a key, so that the API's page asks for one."""
    spec["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    spec["security"] = [{"key": []}]
