"""From Python's arguments to the projects: work folders, batches and dubs."""

import asyncio
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from voxpool.api.stream import SpeechDetails
from voxpool.errors import InvalidRequestError
from voxpool.projects.adapter import AdapterSource
from voxpool.projects.batch.manifest import Entry
from voxpool.projects.batch.plan import BatchSettings
from voxpool.projects.batch.rows import make_rows, read_rows
from voxpool.projects.batch.run import Batch
from voxpool.projects.destination import check_distinct
from voxpool.projects.dubbing.cues import read_cues
from voxpool.projects.dubbing.run import Dub, choose_destination
from voxpool.projects.dubbing.sentences import read_sentences
from voxpool.projects.project import Project
from voxpool.projects.settings import AdapterSettings, DubSettings, OutputSettings, checked
from voxpool.projects.timeline import Timeline
from voxpool.projects.work.segments import Retake
from voxpool.speech.engine import Engine
from voxpool.speech.options import SpeechOptions

P = ParamSpec("P")
R = TypeVar("R")

Retakes = str | Retake | Iterable[str | Retake]
Adapters = Mapping[str, AdapterSource]  # The registered ones, by their names.

_DEFAULTS = SpeechOptions().model_dump()


def as_retakes(retakes: Retakes) -> list[Retake]:
    """Return one retake or several, each as words or as a `Retake`, as a list of the latter."""
    several = [retakes] if isinstance(retakes, str | Retake) else retakes
    return [Retake(retake) if isinstance(retake, str) else retake for retake in several]


def forgetting_given(generate: Callable[P, R]) -> Callable[P, R]:
    """Let an argument that is passed at its default, such as `speed=1.0`, override what a work folder remembers.

    Inside `generate` it cannot be told from an argument that was left out. So its name is added to `forget` here.
    """
    signature = inspect.signature(generate)

    @functools.wraps(generate)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if kwargs.get("work_dir") is not None:
            given = signature.bind(*args, **kwargs).arguments
            kwargs["forget"] = _with_defaults_given(given.get("forget", ()), given)
        return generate(*args, **kwargs)

    return call


def recall_options(project: Project, engine: Engine, adapters: Adapters, given: Mapping[str, Any]) -> SpeechOptions:
    """Return the options that were given, over those that the work folder remembers, if there is one.

    It also has the project remember them, with the engine's settings and the adapter.
    """
    options = SpeechOptions.checked(**given)
    if project.work is None:
        return options
    project.remember_engine(engine.config)
    changed = options.model_dump(exclude_defaults=True)
    changed["lora_name"] = _recall_adapter(project, adapters, options.lora_name)
    if not project.remembers("language"):
        changed.setdefault("language", engine.config.language)
    return project.recall_speech(SpeechOptions.checked(**changed))


async def run_batch(
    engine: Engine,
    adapters: Adapters,
    jobs: str | os.PathLike[str] | Iterable[Mapping[str, Any] | str],
    folder: Path,
    encoding: str | None,
    lexicon: Mapping[str, str] | None,
    defaults: Mapping[str, Any],
) -> list[Entry]:
    """Run a batch to its end, and return its rows' entries. A row's failure is in its entry, and is not raised."""
    source = None
    if isinstance(jobs, str | os.PathLike):
        file = Path(os.path.expanduser(jobs))
        source = file.name
        check_distinct({"the manifest": folder / "manifest.jsonl"}, [("the jobs file", file)])
        rows = await asyncio.to_thread(read_rows, file, encoding)
    else:
        rows = make_rows(jobs)
    digests = {name: adapter.digest for name, adapter in adapters.items()}
    settings = BatchSettings(engine.config, defaults, lexicon and dict(lexicon), digests, source)
    with Batch(rows, folder, settings) as batch:
        await asyncio.to_thread(batch.make_plan)
        await batch.speak(engine)
    return batch.entries


async def run_dub(
    engine: Engine,
    adapters: Adapters,
    project: Project,
    subtitles: Path,
    output: str,
    voice: str | None,
    arguments: Mapping[str, Any],
) -> SpeechDetails:
    """Write a dub, and return its details. `arguments` are its settings, its file's, and its speech's options."""
    given = dict(arguments)

    def take_fields(names: Iterable[str]) -> dict[str, Any]:
        return {name: given.pop(name, None) for name in names}

    project.use_output(output)
    settings = project.recall(checked(DubSettings, **take_fields(DubSettings.model_fields)))
    audio = project.recall_audio(checked(OutputSettings, **take_fields(OutputSettings.model_fields)))
    project.forget(_with_defaults_given((), given))
    seed = project.recall_seed(given.get("seed"))
    options = recall_options(project, engine, adapters, {**given, "seed": seed})
    destination = choose_destination(output, audio, settings)
    check_distinct({"path": destination.path}, [("subtitles", subtitles), ("video", settings.video)])
    cues = await asyncio.to_thread(read_cues, subtitles, settings.encoding)
    sentences = await asyncio.to_thread(read_sentences, cues, options.speakers)
    dub = Dub(sentences, options, project.recall_voice(voice), settings, project)
    timeline = Timeline()
    with project.running():
        await dub.write(engine, destination, timeline)
    return SpeechDetails(seed, timeline)


def _with_defaults_given(forget: Iterable[str], given: Mapping[str, Any]) -> list[str]:
    """Return the names to forget, and those of the remembered options that were passed with their default values."""
    names = [forget] if isinstance(forget, str) else list(forget)
    for name in given.keys() & _DEFAULTS.keys() - {"priority", "timestamps"}:
        if given[name] is not None and given[name] == _DEFAULTS[name]:
            names.append(name)
    return names


def _recall_adapter(project: Project, adapters: Adapters, name: str | None) -> str | None:
    """Return the name of the adapter to speak with: the one given, or the registered one that the last run had.

    It sets `project.adapter` to that adapter's digest. One that is needed and not registered is refused.
    """
    if name is not None and name not in adapters:
        raise InvalidRequestError(f"No adapter is registered as {name!r}. Call register_lora first.")
    given = AdapterSettings()
    if name is not None:
        project.forget(["lora"])
        given = checked(AdapterSettings, lora=adapters[name].path, lora_alpha=adapters[name].alpha)
    wanted = project.recall_adapter(given)
    if wanted.lora is None:
        return None
    for each in adapters if name is None else [name]:
        adapter = adapters[each]
        if os.path.abspath(adapter.path) == os.path.abspath(wanted.lora) and adapter.alpha == wanted.lora_alpha:
            project.adapter = adapter.digest
            return each
    raise InvalidRequestError(
        f"The work folder's speech has the adapter {wanted.lora}. Register it, or pass forget=['lora_name']."
    )
