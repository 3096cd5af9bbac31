"""Measure every published GPU figure into results.jsonl, from which `benchmarks.publish` writes the tables and plot.

    python -m benchmarks.figures FOLDER --peer PEER_ENV/bin/python [RUN ...]

FOLDER holds the checkpoints voxcpm2, voxcpm1.5 and hollow, and gets the logs and the recordings. Without names, this
makes each run that is not yet of today's code, so an interrupted measurement resumes. A run is recorded whole or not at
all, which keeps voxpool's figures and the peer's from one machine. "word-errors" needs Whisper and no GPU.
"""

import argparse
import contextlib
import hashlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.results import RESULTS, ROOT, Results
from voxpool.cli.doctor import versions
from voxpool.pool.devices import probe_machine

LOAD = "benchmarks.load --warm 1 --window 4"
VOXCPM2 = f"{LOAD} FOLDER/voxcpm2 --users 1 8 32 128 256 --clone-users 1 32"
VOXCPM15 = f"{LOAD} FOLDER/voxcpm1.5 --users 1 32 256 --clone-users"
PYTORCH = f"{LOAD} FOLDER/voxcpm2 --users 1 32 --clone-users"
PEER = "--engine nanovllm_voxcpm"
BENCH = "voxpool bench --json --seconds 6 --model FOLDER/voxcpm2 --frontends 2"
QUALITIES = "bfloat16 float16 fp8 fast fp8-fast fastest fp8-fastest buckets"
AMPERE = "benchmarks.stages FOLDER/voxcpm2 --as-ampere --rows 1 192"
ONE_STREAM = "benchmarks.cpu --official-dtypes --streams 1 --patches 12"
CPU_SETTINGS = {"default": '{"max_num_seqs": 4}', "int8": '{"max_num_seqs": 4, "quantization": "int8"}'}

# Each run's steps, as arguments of `python -m`. The first run's starts are those with cold kernel caches.
RUNS = {
    "voxcpm2": {
        "voxpool": f"{VOXCPM2} --timestamp-users 256",
        "peer": f"""{VOXCPM2} {PEER} --options '{{"gpu_memory_utilization": 0.3}}'""",
        "warm": f"{LOAD} FOLDER/voxcpm2 --users --clone-users",
        "faster": "benchmarks.variants FOLDER/voxcpm2 fp8 fp8-fast fp8-fastest",
    },
    "voxcpm1.5": {
        "voxpool": VOXCPM15,
        "peer": f"""{VOXCPM15} {PEER} --options '{{"gpu_memory_utilization": 0.5}}'""",
    },
    "pytorch": {
        "voxpool": f"""{PYTORCH} --options '{{"kernels": "torch"}}'""",
        "peer": f"""{PYTORCH} {PEER} --options '{{"gpu_memory_utilization": 0.3}}'""",
    },
    "settings": {"variants": "benchmarks.variants FOLDER/voxcpm2 int8 8-gib no-graphs no-caches"},
    "step": {"stages": "benchmarks.stages FOLDER/voxcpm2", "floor": "benchmarks.floor FOLDER/voxcpm2"},
    "listeners": {"pcm": f"{BENCH} --max-wait 0.5 --listeners 500 --listeners 800 --listeners 1250"},
    "beside-books": {"pcm": f"{BENCH} --books 16 --listeners 300"},
    "fast": {"pcm": f"{BENCH} --quantization fp8 --flow fast --listeners 1350"},
    # A load settles for half the time that it is measured. This one is past its onset, unlike the 1,250 above.
    "overload": {"steady": f"{BENCH} --seconds 16 --max-wait 0.5 --listeners 1250"},
    "long-text": {
        "batching": "benchmarks.long_text batching --model FOLDER/voxcpm2",
        "scaling": "benchmarks.long_text scaling",
    },
    "books": {"voxcpm2": "benchmarks.books speak --model FOLDER/voxcpm2 --hours 2.2 --works batch wav m4b"},
    "book-memory": {
        work: f"benchmarks.books speak --model FOLDER/voxcpm2 --hours 1.85 --works {work}"
        for work in ("m4b", "m4b-long")
    },
    "plain-book": {"m4b-plain": "benchmarks.books speak --model FOLDER/voxcpm2 --hours 1.85 --works m4b-plain"},
    "failover": {"kill": "benchmarks.failover FOLDER/voxcpm2"},
    "quality": {"record": f"benchmarks.quality record FOLDER/speech.zip {QUALITIES}"},
    "word-errors": {"score": "benchmarks.quality score FOLDER/speech.zip"},
    "quantization": {
        "variants": "benchmarks.variants FOLDER/voxcpm2 default int8-full fp8 --window 2.5",
        "ampere": AMPERE,
        "ampere-int8": f"""{AMPERE} --options '{{"quantization": "int8"}}'""",
        "layers": "benchmarks.outliers layers FOLDER/layers.pt",
        "record": "benchmarks.quality record FOLDER/int8.zip int8",
    },
    "adapters": {"variants": "benchmarks.variants FOLDER/voxcpm2 lora --window 12"},
    "int8-word-errors": {"score": "benchmarks.quality score FOLDER/int8.zip"},
    "outliers": {"model": "benchmarks.outliers model"},
    "cpu": {
        f"{model}-{setting}-{cores}": f"{ONE_STREAM} FOLDER/{model} --cores {cores} --options '{options}'"
        for model in ("voxcpm-0.5b", "voxcpm1.5", "voxcpm2")
        for setting, options in CPU_SETTINGS.items()
        for cores in (2, 8, 16)
    },
}
_CACHES = ("VOXPOOL_HOME", "CUDA_CACHE_PATH", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


def code_digest() -> str:
    files = sorted((ROOT / "src" / "voxpool").rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def describe_machine() -> str:
    machine = probe_machine()
    return ", ".join([*(card.name for card in machine.cards[:1]), f"{os.cpu_count()} cores", versions(machine)])


def rows_in(output: str) -> Iterator[dict]:
    """The JSON objects that begin a line. That of `voxpool bench` holds a row for each load."""
    for start in re.finditer(r'^\{\s*"', output, re.MULTILINE):
        printed, _ = json.JSONDecoder().raw_decode(output, start.start())
        if "trials" not in printed:
            yield printed
        for trial in printed.get("trials", ()):
            yield trial | {"failed_share": round(sum(trial["failures"].values()) / trial["requests"], 3)}


def run_step(command: list[str], log: Path, environment: dict[str, str], timeout: float) -> list[dict]:
    """Whatever the step started ends with it, or the next step would share the card."""
    with log.open("w") as file:
        step = subprocess.Popen(command, stdout=file, cwd=ROOT, env=environment, start_new_session=True)
    try:
        if step.wait(timeout):
            raise subprocess.CalledProcessError(step.returncode, shlex.join(command))
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(step.pid, signal.SIGKILL)
        step.wait()
    return list(rows_in(log.read_text()))


def measure(runs: dict[str, dict[str, str]], folder: Path, peer: str, results: Results, timeout: float) -> list[str]:
    """Gives the names of the runs that failed, whose earlier rows stay."""
    failed, origin = [], {"code": code_digest(), "machine": describe_machine()}
    with tempfile.TemporaryDirectory() as caches:
        environment = os.environ | {name: f"{caches}/{name}" for name in _CACHES}
        for name, steps in runs.items():
            rows, began = [origin], time.monotonic()
            try:
                for step, arguments in steps.items():
                    python = shlex.split(peer) if step == "peer" else [sys.executable]
                    command = [*python, "-m", *(part.replace("FOLDER", str(folder)) for part in shlex.split(arguments))]
                    printed = run_step(command, folder / f"{name}-{step}.log", environment, timeout)
                    rows += ({"step": step} | row for row in printed)
            except (subprocess.SubprocessError, OSError) as error:
                failed.append(name)
                print(f"{name}: {error}", flush=True)
            else:
                results.replace(name, rows)
                print(f"{name}: {len(rows) - 1} rows in {time.monotonic() - began:.0f} s", flush=True)
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="RUN", help=f"of {', '.join(RUNS)}")
    parser.add_argument("--peer", default="", help="the command for a Python that has nano-vllm-voxcpm")
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each step")
    args = parser.parse_intermixed_args()
    results, code = Results(args.results), code_digest()
    names = args.names or [name for name in RUNS if results.code(name) != code]
    runs = {name: steps for name, steps in RUNS.items() if name in names}
    if unknown := set(names) - set(runs):
        parser.error(f"there is no run named {', '.join(sorted(unknown))}")
    if not args.peer and any("peer" in steps for steps in runs.values()):
        parser.error("these runs need --peer")
    if failed := measure(runs, args.folder.resolve(), args.peer, results, args.timeout):
        sys.exit(f"Failed: {' '.join(failed)}")


if __name__ == "__main__":
    main()
