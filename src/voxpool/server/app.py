"""Putting the routes, the middleware and the engine's life together."""

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from voxpool import __version__
from voxpool.errors import VoxpoolError
from voxpool.server.failures import Failure
from voxpool.server.middleware import Gate, Observer, StalledReaderGuard
from voxpool.server.routes import native, openai, playground, status, websocket
from voxpool.server.service import Service
from voxpool.server.settings import Settings

_ROUTERS = (native.router, openai.router, websocket.router, status.router, playground.router)
_EXPOSED_HEADERS = [
    *("X-Audio-Sample-Rate", "X-Audio-Channels", "X-Audio-Encoding"),
    *("X-Seed", "X-Finish-Reason", "X-Request-Id", "Retry-After"),
]


def build_app(settings: Settings) -> FastAPI:
    service = Service(settings)
    app = FastAPI(
        title="voxpool",
        version=__version__,
        description="Streaming text-to-speech with VoxCPM. Voice agents use the WebSocket `/v1/audio/speech/stream`.",
        lifespan=lambda _: service.running(),
        redoc_url=None,
    )
    app.state.service = service
    for router in _ROUTERS:
        app.include_router(router)
    for kind in (HTTPException, RequestValidationError, VoxpoolError):
        app.add_exception_handler(kind, _answer_failure)

    # The last one added is the outermost.
    app.add_middleware(StalledReaderGuard, timeout=settings.client_timeout)
    app.add_middleware(Gate, service=service)
    if settings.allow_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allow_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=_EXPOSED_HEADERS,
        )
    routes = [getattr(route, "path", "") for router in _ROUTERS for route in router.routes]
    app.add_middleware(Observer, service=service, routes=[*routes, "/docs", "/openapi.json"])
    if settings.api_key:
        _declare_bearer_keys(app.openapi())
    return app


async def _answer_failure(request: Request, error: Exception) -> Response:
    failure = Failure.of(error)
    if failure.is_servers_fault:
        Service.of(request).report_failure(error, request.scope)
    return failure.response(request.scope)


def _declare_bearer_keys(spec: dict[str, Any]) -> None:
    spec["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    spec["security"] = [{"key": []}]
