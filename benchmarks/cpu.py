"""The rate on the CPU, beside the official `voxcpm` package, which speaks one request after another.

python -m benchmarks.cpu MODEL_DIR --streams 1 4
"""

import argparse
import asyncio
import json
import tempfile
import time
from pathlib import Path

from benchmarks.load import WORDS
from tests.support.official import load_official
from tests.support.processes import collect
from voxpool import AsyncVoxCPM

TEXT = " ".join(WORDS) + "."


def report(engine: str, streams: int, audio_seconds: float, began: float) -> None:
    rate = round(audio_seconds / (time.perf_counter() - began), 3)
    print(json.dumps({"engine": engine, "streams": streams, "audio_s_per_s": rate}), flush=True)


async def ours(model: Path, all_streams: list[int], patches: int) -> None:
    async with AsyncVoxCPM(model, devices=["cpu"], enable_prefix_caching=False) as server:
        rate = (await server.get_model_info())["sample_rate"]
        await collect(server.generate(TEXT, max_generate_length=2, split=False))
        for streams in all_streams:
            began = time.perf_counter()
            requests = (server.generate(TEXT, max_generate_length=patches, split=False) for _ in range(streams))
            report("voxpool", streams, sum(map(len, await asyncio.gather(*map(collect, requests)))) / rate, began)


def official(model: Path, dtype: str, all_streams: list[int], patches: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        engine = load_official(model.absolute(), Path(scratch), dtype)
        engine.generate(target_text=TEXT, max_len=2)
        for streams in all_streams:
            began = time.perf_counter()
            samples = sum(engine.generate(target_text=TEXT, max_len=patches).numel() for _ in range(streams))
            report(f"voxcpm {dtype}", streams, samples / engine.sample_rate, began)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--patches", type=int, default=8)
    parser.add_argument("--official-dtypes", nargs="*", default=["float32", "bfloat16"])
    args = parser.parse_args()
    asyncio.run(ours(args.model, args.streams, args.patches))
    for name in args.official_dtypes:
        official(args.model, name, args.streams, args.patches)
