"""Draw the figure of docs/performance.md from the output of load.py for each engine.

uv run --with matplotlib python -m benchmarks.plot ours.jsonl peer.jsonl -o docs/load.svg
"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("runs", nargs="+", type=Path)
parser.add_argument("-o", "--output", default="load.svg")
args = parser.parse_args()

plt.rcParams["svg.fonttype"] = "none"
figure, (rate, delay) = plt.subplots(1, 2, figsize=(10, 3.2), layout="constrained")
ticks = set()
for run in args.runs:
    header, *rows = map(json.loads, run.read_text().splitlines())
    columns = {key: [row[key] for row in rows if row["work"] == "text"] for key in rows[0]}
    users, name = columns["users"], header["engine"].replace("nanovllm_", "nano-vllm-")
    (line,) = rate.plot(users, columns["audio_s_per_s"], "o-", label=name)
    delay.plot(users, columns["first_chunk_ms_p50"], "o-", color=line.get_color(), label=f"{name}, p50")
    delay.plot(users, columns["first_chunk_ms_p95"], ":", color=line.get_color(), label="p95")
    ticks.update(users)
for axes, title in ((rate, "Seconds of audio a second"), (delay, "First chunk, ms")):
    axes.set(title=title, xlabel="Users", xscale="log", ylim=0)
    axes.set_xticks(sorted(ticks), map(str, sorted(ticks)), fontsize=8)
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
figure.savefig(args.output)
