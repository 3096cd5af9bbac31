"""`voxpool bench`."""

import json
import math
import multiprocessing
import shlex
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

import typer

from voxpool.cli import options
from voxpool.cli.flags import Flags, flag_name, with_flags
from voxpool.config import EngineConfig
from voxpool.diagnostics.bench.server import own_server
from voxpool.diagnostics.bench.trials import FIRST_AUDIO_MS, Trial, Trials, find_most
from voxpool.system.machine import count_cores, raise_file_limit

_HEADINGS = "Listeners  Requests  Failed  Stalled  First audio p50 / p99, ms  Heard  Drawn  Cores  Carried"
_GUESSED_SHARE = 0.85  # The search starts at this share of what the workers can make.
_PLANNED_SHARE = 0.75  # The rest is for bursts.
_MAX_CLIENTS = 4


@dataclass(frozen=True)
class Plan:
    """How to deploy on a machine like this one."""

    listeners: int
    cores: int
    command: str


@with_flags
def bench(
    context: typer.Context,
    config: Annotated[EngineConfig, Flags(variables=False)],  # The server reads the variables itself.
    listeners: Annotated[list[int] | None, typer.Option(min=1, help="Try this many, and do not search.")] = None,
    format: Annotated[Literal["pcm", "mp3"], typer.Option(help="What the listeners ask for.")] = "pcm",
    books: Annotated[int, typer.Option(min=0, help="Long texts at batch priority, beside the listeners.")] = 0,
    seconds: Annotated[float, typer.Option(min=1, help="For how long each load is measured.")] = 8,
    as_json: options.AsJson = False,
) -> None:
    """Find how many listeners this machine carries. It also takes the other flags of `voxpool serve`."""
    raise_file_limit()
    flags = [*_engine_flags(config, context.params), *context.args]
    num_clients = max(1, min(_MAX_CLIENTS, count_cores() // 4))
    show = options.note if as_json else print
    tried: dict[int, Trial] = {}

    def run_trial(count: int) -> bool:
        """Run a trial, keep it and show its row. Return whether its listeners were carried."""
        tried[count] = trials.run(count)
        show(_row(tried[count]))
        return tried[count].carried

    options.note("Starting a server, and saving voices.")
    with multiprocessing.get_context("spawn").Pool(num_clients + 1) as clients, own_server(flags) as server:
        trials = Trials(server, server.prepare(format), clients, num_clients, seconds, books)
        num_workers = len(server.workers())
        show(_HEADINGS)
        if listeners:
            most = max(filter(run_trial, listeners), default=0)
        else:
            most = find_most(max(1, int(_GUESSED_SHARE * trials.full_rate())), run_trial)

    carried = min(most, round(tried[most].heard)) if most else 0
    plan = _plan(tried[most], carried, num_workers, flags) if carried and not listeners else None
    if as_json:
        rows = [asdict(trial) | {"carried": trial.carried} for trial in tried.values()]
        result = {"format": format, "carried": carried, "plan": asdict(plan) if plan else None, "trials": rows}
        print(json.dumps(result, indent=2))
    elif plan:
        print(f"\nThis machine carries {carried} listeners as {format}. Plan on {plan.listeners}, with")
        print(f"{plan.cores} cores, and deploy with:\n\n    {plan.command}")
    elif not listeners:
        print(f"\nThis machine carries no listener: each must start within {FIRST_AUDIO_MS} ms, and never stall.")


def _engine_flags(config: EngineConfig, arguments: dict[str, Any]) -> list[str]:
    """Return the engine's flags as the user wrote them, for the server's command line."""
    flags = []
    for name in EngineConfig.model_fields:
        value = arguments.get(name) if name in config.model_fields_set else None
        if isinstance(value, bool):
            flags.append(flag_name(name if value else f"no_{name}"))
        elif value is not None:
            flags += [flag_name(name), value]
    return flags


def _plan(trial: Trial, carried: int, num_workers: int, flags: list[str]) -> Plan:
    """Advise on a deployment. With a limit on waiting, a server that is full refuses newcomers and stays quick."""
    limit = [] if "--max-wait" in flags else ["--max-wait", "0.5"]
    return Plan(
        listeners=max(1, int(_PLANNED_SHARE * carried)),
        cores=math.ceil(trial.cores) + num_workers,
        command=shlex.join(["voxpool", "serve", *flags, *limit]),
    )


def _row(trial: Trial) -> str:
    """Return a trial as a row under the headings."""
    percentiles = (trial.first_audio_ms_p50, trial.first_audio_ms_p99)
    first_audio = " / ".join("-" if ms is None else f"{ms:.0f}" for ms in percentiles)
    verdict = "yes" if trial.carried else "no"
    causes = "".join(f", {count} {cause}" for cause, count in trial.failures.items())
    return (
        f"{trial.listeners:>9} {trial.requests:>9} {sum(trial.failures.values()):>7} {trial.stalled:>8} "
        f"{first_audio:>26} {trial.heard:>6.0f} {trial.drawn:>6.0f} {trial.cores:>6.1f}  {verdict}{causes}"
    )
