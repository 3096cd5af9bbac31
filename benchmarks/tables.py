"""The tables of GPU figures, as Markdown. Each public function is a block that `benchmarks.publish` fills."""

from collections.abc import Iterable, Sequence

from benchmarks.results import Results

_COMPARED = "Rate | Peer's | Ratio | First chunk p50 / p95, ms | Peer's"
_STAGES = ("encoder", "lms", "flow", "decoder")


def _table(heading: str, rows: Iterable[Sequence[object]], align: str = "") -> str:
    """`align` has "l" or "r" for each column. By default, all but the first are figures."""
    names = heading.split(" | ")
    rule = ("---" if side == "l" else "---:" for side in align or "l" + "r" * (len(names) - 1))
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in (names, rule, *rows))


def _rate(row: dict) -> str:
    rate = row["audio_s_per_s"]
    return f"{rate:.1f}" if rate < 100 else f"{rate:,.0f}"


def _first_chunk(row: dict) -> str:
    return f"{row['first_chunk_ms_p50']:.0f} / {row['first_chunk_ms_p95']:.0f}"


def _first_audio(row: dict) -> str:
    return f"{row['first_audio_ms_p50']:,.0f} / {row['first_audio_ms_p99']:,.0f}"


def _both(results: Results, run: str, **fields: object) -> list[dict]:
    return [results.row(run, step, **fields) for step in ("voxpool", "peer")]


def _compare(ours: dict, peer: dict) -> list[str]:
    ratio = ours["audio_s_per_s"] / peer["audio_s_per_s"]
    return [_rate(ours), _rate(peer), f"{ratio:.1f}", _first_chunk(ours), _first_chunk(peer)]


def _variant(results: Results, variant: str | None, users: int, work: str = "text") -> dict:
    """No variant has every load, so the row may be empty. The default's rows are those beside the peer."""
    if variant is None:
        return results.row("voxcpm2", "voxpool", work=work, users=users)
    source = ("voxcpm2", "faster") if variant.startswith("fp8") else ("settings", "variants")
    return next(iter(results.rows(*source, variant=variant, work=work, users=users)), {})


def _is_carried(row: dict) -> bool:
    return not row["failed"] and not row["stalled_share"] and row["first_audio_ms_p99"] < 250


def headline(results: Results) -> str:
    one, many = (_both(results, "voxcpm2", work="text", users=users) for users in (1, 256))
    table = _table(
        "VoxCPM2 on one H100, in one run | voxpool | nano-vllm-voxcpm",
        [
            ["Seconds of audio a second, 1 user", *map(_rate, one)],
            ["Seconds of audio a second, 256 users", *map(_rate, many)],
            ["First audio, 1 user", *(f"{row['first_chunk_ms_p50']:.0f} ms" for row in one)],
            ["Streams that stall, 256 users", *(f"{row['stalled_share']:.0%}" for row in many)],
        ],
    )
    fastest = _rate(_variant(results, "fp8-fastest", 256))
    card = max(row["listeners"] for row in results.rows("listeners", "pcm", carried=True))
    fed = max(row["listeners"] for row in results.rows("host-h200-pcm", "load") if _is_carried(row))
    return f"""{table}

Both run in bfloat16 with the official solver. [Faster settings](docs/performance.md#faster-settings), whose quality was
measured on the demo only, reach {fastest}. [Over HTTP](docs/performance.md#listeners-over-http), one H100 carries
{card:,} listeners. With the GPU taken out of the measurement, a 16-core server fed {fed:,} with PCM."""


def voxcpm2(results: Results) -> str:
    rows = []
    for users in (1, 8, 32, 128, 256):
        pair = _both(results, "voxcpm2", work="text", users=users)
        floor = results.row("step", "floor", precision="bfloat16", rows=users)["audio_s_per_s"]
        rows.append([users, *_compare(*pair), *(f"{row['stalled_share']:.0%}" for row in pair), f"{floor:,}"])
    return _table(f"VoxCPM2, users | {_COMPARED} | Stalled | Peer's | Floor", rows)


def cloning(results: Results) -> str:
    rows = []
    for users in (1, 32):
        uncached = _variant(results, "no-caches", users, "clone")
        rows.append([users, *_compare(*_both(results, "voxcpm2", work="clone", users=users)), _rate(uncached)])
    return _table(f"VoxCPM2, users cloning | {_COMPARED} | Rate without the caches", rows)


def voxcpm15(results: Results) -> str:
    rows = ([users, *_compare(*_both(results, "voxcpm1.5", work="text", users=users))] for users in (1, 32, 256))
    return _table(f"VoxCPM1.5, users | {_COMPARED}", rows)


def start(results: Results) -> str:
    seconds = (results.row("voxcpm2", step, work="start")["seconds"] for step in ("voxpool", "warm", "peer"))
    return _table(
        "VoxCPM2 | Cold kernel caches | Warm ones | The peer, cold",
        [["From `from_pretrained` to the first audio", *(f"{each:.0f} s" for each in seconds)]],
    )


def faster(results: Results) -> str:
    rows = []
    for name, variant, trade in (
        ("Default", None, "Nothing"),
        ('`quantization="fp8"`', "fp8", "The transformers' products round to 8 bits"),
        ('The same with `flow="fast"`', "fp8-fast", "Also another solver, about as accurate as the official one"),
        ('The same with `flow="fastest"`', "fp8-fastest", "Instead, 37% of the DiT's layers are estimated and not run"),
    ):
        one, many = (_variant(results, variant, users) for users in (1, 256))
        first_chunk, stalled = f"{many['first_chunk_ms_p50']:.0f}", f"{many['stalled_share']:.0%}"
        rows.append([name, _rate(one), _rate(many), first_chunk, stalled, trade])
    heading = "VoxCPM2 | Rate, 1 user | Rate, 256 users | First chunk p50, 256 users, ms | Stalled | What it trades"
    return _table(heading, rows, "lrrrrl")


def pytorch(results: Results) -> str:
    rows = ([users, *_compare(*_both(results, "pytorch", work="text", users=users))] for users in (1, 32))
    return _table(f'VoxCPM2 with `kernels="torch"`, users | {_COMPARED}', rows)


def eager(results: Results) -> str:
    one, many = (_rate(_variant(results, "no-graphs", users)) for users in (1, 32))
    return f"Without CUDA graphs (`enforce_eager=True`), the Triton kernels make {one} for one user and {many} for 32."


def stages(results: Results) -> str:
    rows = (
        [row["rows"], *(f"{row[name]:#.3g}" if row[name] > 1 else f"{row[name]:.2f}" for name in _STAGES)]
        for row in results.rows("step", "stages")
    )
    return _table("Sequences | Patch encoder, ms | Both LMs | Flow | Audio decoder", rows, "rrrrr")


def listeners(results: Results) -> str:
    rows = []
    for name, front_ends, format, source, count in (
        ("VoxCPM2", 2, "PCM", ("listeners", "pcm"), 500),
        ("VoxCPM2", 2, "PCM", ("listeners", "pcm"), 800),
        ('VoxCPM2, fp8, `flow="fast"`, on an H200', 2, "PCM", ("fast", "pcm"), 1350),
    ):
        row = results.row(*source, listeners=count)
        carried = "Yes" if row["carried"] else "No"
        rows.append([name, front_ends, format, f"{count:,}", carried, _first_audio(row), row["cores"]])
    heading = "Model and settings | Front ends | Format | Listeners | Carried | First audio p50 / p99, ms | Cores used"
    return _table(heading, rows, "lrlrlrr")


def host(results: Results) -> str:
    rows = []
    for name, run in (
        ("An H100's, with a named key", "host-h100"),
        ("An H200's", "host-h200-pcm"),
        ("A fast one, of an H100", "host-h100-fast"),
        ("A middling one, of an H100", "host-h100-mp3"),
        ("A slow one, of an H100", "host-h100-slow"),
    ):
        for row in results.rows(run, "load"):
            carried = "Yes" if _is_carried(row) else "No"
            rows.append(
                [name, row["format"].upper(), f"{row['listeners']:,}", carried, _first_audio(row), row["cores"]]
            )
    heading = "Host | Format | Listeners | Carried | First audio p50 / p99, ms | Cores used"
    return _table(heading, rows, "llrlrr")


def pressure(results: Results) -> str:
    rows = []
    for name, source, count in (
        ("1,250 listeners, 1.4 times the full rate, with `--max-wait 0.5`", ("overload", "steady"), 1250),
        ("The same, as the slots first fill", ("listeners", "pcm"), 1250),
        ("300 listeners beside 16 books at batch priority, on an H200", ("beside-books", "pcm"), 300),
    ):
        row = results.row(*source, listeners=count)
        rows.append([name, f"{row['failed_share']:.0%}", row["stalled"], _first_audio(row), f"{row['drawn']:,.0f}"])
    return _table("VoxCPM2 under pressure | Refused | Stalled | First audio p50 / p99, ms | The GPU's rate", rows)


def long_text(results: Results) -> str:
    together, in_turn = (results.row("long-text", "batching", work=work) for work in ("together", "in turn"))
    short, long, first = (results.row("long-text", "scaling", work=work) for work in ("short", "long", "first audio"))
    rows = [
        [
            f"VoxCPM2, 600 words as one request of {together['segments']} segments, with retries off",
            f"{together['seconds']:.1f} s, against {in_turn['seconds']:.1f} s for the segments in turn",
        ],
        [
            f"Demo model, {short['segments']} segments and {long['segments']}",
            f"{short['seconds']:.1f} s and {long['seconds']:.1f} s, with peaks of {short['mib']} and {long['mib']} MiB "
            "in the calling process",
        ],
        [
            "Demo model, first audio",
            f"{first['sentence_ms']} ms for one sentence, {first['book_ms']} ms for 1,000 paragraphs",
        ],
    ]
    return _table("Measure | Result", rows, "ll")


def memory(results: Results) -> str:
    rows = []
    for name, variant, streams, allowed in (("bfloat16", "8-gib", 32, 8), ("int8", "int8", 4, 5)):
        used = results.row("settings", "variants", variant=variant, work="memory")["gib"]
        rows.append([name, streams, f"{allowed} GiB", f"{used:.1f} GiB"])
    return _table("VoxCPM2 | Streams | Allowed | Used, with the CUDA context", rows)


def quality(results: Results) -> str:
    rows = []
    for variant in ("bfloat16", "float16", "int8", "fp8", "fast", "fp8-fast", "fastest", "fp8-fastest"):
        scored, recorded = ("int8-word-errors", "quantization") if variant == "int8" else ("word-errors", "quality")
        heard = results.row(scored, "score", variant=variant)
        row = results.row(recorded, "record", variant=variant)
        errors = (f"{row[name]:.1%}" if row[name] else "" for name in ("step_error", "step_error_with_outliers"))
        name = ", ".join(f'`"{part}"`' if part.startswith("fast") else part for part in variant.split("-"))
        rows.append([name, f"{heard['word_errors']:.1%}", heard["stopped"], *errors, row["converged_db"]])
    table = _table("Demo model | Word errors | Stopped, of 60 | Step error | With outliers | Signal to noise, dB", rows)
    buckets = results.row("word-errors", "score", variant="buckets")
    return f"""{table}

In bfloat16, six sentences in each of the {buckets["sentences"] // 6} batch sizes that have a graph had \
{buckets["word_errors"]:.1%} word errors."""


def books(results: Results) -> str:
    rows = []
    for name, source, work in (
        ("A batch of sentences as WAV files", ("books", "voxcpm2"), "batch"),
        ("A book as WAV", ("books", "voxcpm2"), "wav"),
        ("A book as M4B, with `--loudness` and `--work-dir`", ("books", "voxcpm2"), "m4b"),
        ("An M4B with neither flag", ("plain-book", "m4b-plain"), "m4b-plain"),
        ("An M4B with both", ("book-memory", "m4b"), "m4b"),
        ("The same with ten times the text", ("book-memory", "m4b-long"), "m4b-long"),
    ):
        row = results.row(*source, work=work)
        share = f"{row['share_of_batch']:.2f}" if "share_of_batch" in row else ""
        rows.append([name, f"{row['audio_min'] / 60:.1f} h", _rate(row), share, f"{row['peak_mib']:,} MiB"])
    return _table("VoxCPM2 | Audio | Rate | Share of the batch's | Peak memory, without the worker", rows)


def word_times(results: Results) -> str:
    plain, timed = (_variant(results, None, 256, work) for work in ("text", "timestamps"))
    rows = (
        [name, f"{share:.1%}", f"{row['first_chunk_ms_p50']:.0f}", f"{row['stalled_share']:.1%}"]
        for name, share, row in (("No request", 1, plain), ("Every request", timed["share_of_text_rate"], timed))
    )
    return _table("Word times for | Rate | First chunk p50, ms | Streams that stalled", rows)


def failover(results: Results) -> str:
    row = results.row("failover", "kill")
    gaps = (f"{row[name]:.0f} ms" for name in ("longest_gap_ms_before", "longest_gap_ms"))
    return _table(
        "Streams moved | Longest gap between chunks, before | Across the kill | Stalled | Worker back after",
        [[row["moved"], *gaps, row["stalled"], f"{row['replaced_within_s']:.0f} s"]],
        "rrrrr",
    )


def _rate_and_gain(row: dict, baseline: dict) -> str:
    gain = row["audio_s_per_s"] / baseline["audio_s_per_s"]
    return _rate(row) if row is baseline else f"{_rate(row)} ({gain:.2f} times)"


def quantization(results: Results) -> str:
    rows = []
    for users in (1, 32, 256):
        loads = [
            results.row("quantization", "variants", variant=variant, work="text", users=users)
            for variant in ("default", "int8-full", "fp8")
        ]
        rows.append([users, *(_rate_and_gain(load, loads[0]) for load in loads)])
    return _table("VoxCPM2, users | bfloat16 | int8 | fp8", rows)


def ampere(results: Results) -> str:
    rows = []
    for sequences in (1, 192):
        steps = [results.row("quantization", step, rows=sequences) for step in ("ampere", "ampere-int8")]
        rows.append([sequences, *(_rate_and_gain(step, steps[0]) for step in steps)])
    return _table("With Ampere's kernels, sequences in a step | bfloat16 | int8", rows)


def adapters(results: Results) -> str:
    unused, used = (results.row("adapters", "variants", work=work) for work in ("text", "adapters"))
    rows = [["With 8 adapter slots, unused", _rate(unused)], ["Spread over 8 adapters", _rate_and_gain(used, unused)]]
    return _table("VoxCPM2, 32 users | Rate", rows)


def cpu(results: Results) -> str:
    rows = []
    for name, model in (("VoxCPM-0.5B", "voxcpm-0.5b"), ("VoxCPM1.5", "voxcpm1.5"), ("VoxCPM2", "voxcpm2")):
        for setting in ("default", "int8"):
            rates = (results.row("cpu", f"{model}-{setting}-{cores}")["audio_s_per_s"] for cores in (2, 8, 16))
            rows.append([name, setting, *(f"{rate:.2f}" for rate in rates)])
    return _table("One stream | Setting | 2 cores | 8 cores | 16 cores", rows, "llrrr")


def outliers(results: Results) -> str:
    rows = (
        [row["precision"], row["median_db"], row["worst_twentieth_db"]] for row in results.rows("outliers", "model")
    )
    table = _table("SmolLM2-135M | Median, dB | Worst twentieth, dB", rows)
    on_cpu = {row["layer"]: row["median_db"] for row in results.rows("quantization", "layers", device="cpu")}
    loss = max(on_cpu[row["layer"]] - row["median_db"] for row in results.rows("quantization", "layers"))
    return f"""{table}

On the {len(on_cpu)} products whose inputs have the largest outliers of their kind, int8's median is \
{min(on_cpu.values())} to {max(on_cpu.values())} dB on a CPU. The
H100's kernels, whose results are rounded to bfloat16 too, are at most {loss:.1f} dB below that."""
