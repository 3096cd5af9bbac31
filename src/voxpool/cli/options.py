"""The flags that several commands share, and the engine that they describe."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from voxpool.api import SyncVoxCPM
from voxpool.errors import InvalidRequestError

Model = Annotated[
    str, typer.Option(envvar=["VOXPOOL_MODEL", "NANOVLLM_MODEL_PATH"], help="A folder, a hub id or 'demo'.")
]
Devices = Annotated[
    str | None,
    typer.Option(
        envvar=["VOXPOOL_DEVICES", "NANOVLLM_SERVERPOOL_DEVICES"],
        help="One for each worker: 0,1 or cpu,cpu or all. Default: GPU 0, else cpu.",
    ),
]
DType = Annotated[str, typer.Option(envvar="VOXPOOL_DTYPE", help="auto, bfloat16, float16 or float32.")]
Quantization = Annotated[str | None, typer.Option(envvar="VOXPOOL_QUANTIZATION", help="int8 or fp8.")]
Kernels = Annotated[str, typer.Option(envvar="VOXPOOL_KERNELS", help="auto, triton, flash-attn or torch.")]
VoicesDir = Annotated[
    Path | None,
    typer.Option(envvar="VOXPOOL_VOICES_DIR", help="Where voices are saved. Default: $VOXPOOL_HOME/voices."),
]
Seed = Annotated[int | None, typer.Option(help="Makes the result repeatable.")]

TRANSCRIPT_ADVICE = 'Give --transcript the words themselves, as in --transcript "$(cat FILE)".'
_SEQUENCES = 32  # one text's look-ahead: a server's 512 would only take longer to start


def note(message: str) -> None:
    """Standard output is for results."""
    print(message, file=sys.stderr)


def refuse_file_name(words: str | None, advice: str) -> None:
    """A bare word such as "docs" is spoken even if a file has that name."""
    if words and len(os.path.splitext(words)[1]) > 1 and os.path.isfile(words):
        raise InvalidRequestError(f"{words} is the name of a file. {advice}")


def start_engine(model: str, **settings: Any) -> SyncVoxCPM:
    if model == "demo":
        note("Using the tiny English demo model. For a real one, pass --model openbmb/VoxCPM2 or set VOXPOOL_MODEL.")
    return SyncVoxCPM(model, max_num_seqs=_SEQUENCES, **settings)
