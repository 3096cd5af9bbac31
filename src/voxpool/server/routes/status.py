"""The routes for operators: probes, metadata and metrics."""

from fastapi import APIRouter, Request, Response

from voxpool.server.schemas import ErrorBody, Info, Status
from voxpool.server.service import Service, unavailable

router = APIRouter(tags=["Status"], responses={503: {"model": ErrorBody}})


@router.get("/health", openapi_extra={"security": []})
async def health(request: Request) -> Status:
    """The process is alive. It answers while the model loads, and fails only when a restart is needed."""
    await Service.of(request).check_alive()
    return Status()


@router.get("/ready", openapi_extra={"security": []})
async def ready(request: Request) -> Status:
    """The server can speak now: 503 while it loads, while it drains and when no worker is up."""
    service = Service.of(request)
    service.check_accepting()
    if not any(worker["state"] == "ready" for worker in (await service.engine.stats())["workers"]):
        raise unavailable("No worker is up.")
    return Status()


@router.get("/info")
async def info(request: Request) -> Info:
    """The model, the MP3 and LoRA settings, and the state of each worker."""
    service = Service.of(request)
    settings = service.settings
    names = await service.adapters.names()
    enabled = settings.lora_config is not None
    lora = {name: value if enabled else _when_off(value) for name, value in settings.lora_fields().items()}
    return Info(
        model=service.model_info,
        mp3={"bitrate_kbps": settings.mp3_bitrate_kbps, "quality": settings.mp3_quality},
        lora={"enabled": enabled, **lora, "registered_names": names, "loaded": bool(names)},
        workers=await service.workers(),
    )


def _when_off(value: object) -> object:
    return False if isinstance(value, bool) else [] if isinstance(value, list) else None


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics(request: Request) -> Response:
    """Metrics in Prometheus's text format."""
    service = Service.of(request)
    return Response(service.metrics.render(await service.workers()), media_type="text/plain; version=0.0.4")
