"""One step of the chosen engine against the float32 reference and the official package. It runs as a child process.

Each reference speaks a few patches on the CPU. The engine then draws each of them again from the reference's earlier
ones, so that no difference builds up. The median counts, since a tie in the scalar quantiser may send a patch astray.
"""

import gc
import io
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import torch
from msgspec.structs import replace
from torch import Tensor

from voxpool.checkpoint.config import ModelConfig
from voxpool.config import EngineConfig
from voxpool.diagnostics.check.findings import Finding, StepsJob, judged
from voxpool.messages.hardware import choose_device
from voxpool.messages.protocol import Submit
from voxpool.messages.sequence import SamplingParams, SequenceRequest, noise_key
from voxpool.system.helpers import answer_requests
from voxpool.text.tokenizer import Tokenizer
from voxpool.worker.devices.probe import probe
from voxpool.worker.runtime.agreement import relative_error
from voxpool.worker.runtime.startup import Loaded, load
from voxpool.worker.scheduler.scheduler import Scheduler

_PATCHES = 7
# What each setting may add to a step's error: at least three times what it adds on the demo model.
_ALLOWANCES = {"float32": 0.001, "bfloat16": 0.05, "float16": 0.05, "int8": 0.05, "fp8": 0.17, None: 0.0}
_OTHER_FLOW_ALLOWANCE = 0.2
_DECODER_LIMIT = 0.05


@torch.inference_mode()
def compare_steps(job: StepsJob) -> list[Finding]:
    """Compare the engine's step with both references, and its decoder with float32. One model is loaded at a time."""
    folder = Path(job.folder)
    machine = probe()
    small = {"max_num_seqs": 1, "num_kvcache_blocks": 1}
    config = EngineConfig.model_validate_json(job.config).model_copy(update=small)
    model = ModelConfig.read(folder)
    choice = choose_device(machine, job.device, config, model.base_lm.width)
    tokenizer = Tokenizer(folder, model.lm_config.vocab_size)
    request = SequenceRequest(tokenizer.encode(job.text), _PATCHES, noise_key(0), SamplingParams())

    plain = config.model_copy(update={"dtype": "float32", "quantization": None, "kernels": "torch"})
    reference = load(folder, plain, choose_device(machine, "cpu", plain))
    patches = list(_draw(reference, request, []))
    audio = _decode(reference, patches)
    del reference
    gc.collect()

    official: list[bytes] | ImportError
    try:
        official = _draw_officially(folder, job.text, request, "float32" if choice.dtype == "float32" else "bfloat16")
    except ImportError as error:
        official = error
    gc.collect()

    engine = load(folder, config, choice)
    limit = _ALLOWANCES[choice.dtype] + _ALLOWANCES[config.quantization]
    findings = [
        _judge_error("step against float32", _step_error(engine, request, patches), limit),
        _judge_error("decoder against float32", relative_error(_decode(engine, patches), audio), _DECODER_LIMIT),
    ]
    if isinstance(official, ImportError):
        return [*findings, Finding("step against official", "skipped", f"it cannot be imported: {official}")]
    if config.flow != "exact":
        limit += _OTHER_FLOW_ALLOWANCE
    return [*findings, _judge_error("step against official", _step_error(engine, request, official), limit)]


def _draw(loaded: Loaded, request: SequenceRequest, history: list[bytes]) -> Iterator[bytes]:
    """Give the patches that a model draws after those of `history`."""
    scheduler = Scheduler(loaded.runner.model.config, loaded.capacity, prefix_caching=False)
    scheduler.add(Submit(0, request, request.max_patches, None, b"".join(history)), 0.0)
    while plan := scheduler.plan():
        result, _ = loaded.runner.launch(plan).wait()
        scheduler.finish(plan, result, 0.0)
        yield from result.patches


def _draw_officially(folder: Path, text: str, request: SequenceRequest, dtype: str) -> list[bytes]:
    """Return the patches that the official package draws from the request's noise. What it prints is dropped."""
    printed = io.StringIO()
    with redirect_stdout(printed), redirect_stderr(printed), tempfile.TemporaryDirectory() as scratch:
        from voxpool.diagnostics.check import official

        model = official.load_official(folder, Path(scratch), dtype)
        latents, _ = official.generate(model, text, None, request.noise_key, request.max_patches)
    return [patch.tobytes() for patch in latents]


def _step_error(engine: Loaded, request: SequenceRequest, patches: list[bytes]) -> float:
    """Draw each patch again from those before it, and return the median relative error. It is NaN if any is."""
    errors = []
    for index, patch in enumerate(patches):
        drawn = next(_draw(engine, replace(request, max_patches=index + 1), patches[:index]))
        errors.append(relative_error(_to_tensor(drawn), _to_tensor(patch)))
    return float(torch.tensor(errors).median())


def _decode(loaded: Loaded, patches: list[bytes]) -> Tensor:
    """Return the audio of some patches."""
    latents = _to_tensor(b"".join(patches)).view(-1, loaded.runner.model.config.feat_dim)
    return loaded.runner.decoder.decode_whole(latents).cpu()


def _to_tensor(latents: bytes) -> Tensor:
    """Return latents as a flat tensor."""
    return torch.frombuffer(bytearray(latents), dtype=torch.float32)


def _judge_error(name: str, error: float, limit: float) -> Finding:
    """Return a finding that says whether a relative error is within its limit."""
    return judged(name, error <= limit, f"differs by {error:.2%}, of at most {limit:.1%}")


if __name__ == "__main__":
    answer_requests(StepsJob, lambda _: compare_steps)
