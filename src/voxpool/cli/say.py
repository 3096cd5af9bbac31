"""`voxpool say`."""

import asyncio
import contextlib
import os
import sys
import textwrap
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import IO, Annotated, Literal

import typer
from rich import progress
from rich.console import Console

from voxpool.api.stream import Waveform
from voxpool.api.sync import Speech
from voxpool.api.voice_store import Voice, VoiceStore
from voxpool.api.voices import BUILTIN_VOICES, unknown_voice, voice_from_clip, voices_folder
from voxpool.audio.encode import FORMATS, AudioEncoder, AudioFileWriter, format_of_path, output_rate
from voxpool.audio.tempo import check_speed
from voxpool.cli import options
from voxpool.cli.output import open_output
from voxpool.config import EngineConfig
from voxpool.errors import InvalidRequestError
from voxpool.text.duration import estimate_seconds
from voxpool.text.files import decode_text
from voxpool.text.number_reader import NumberReader
from voxpool.text.script import check_text, read_lines, take_style
from voxpool.text.splitter import MAX_SECONDS
from voxpool.text.subtitles import format_subtitles

_MAX_FILE_BYTES = 1 << 27


def say(
    text: Annotated[str | None, typer.Argument(help="What to say, or - to read standard input.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Its extension picks the format. - is standard output.")
    ] = None,
    file: Annotated[Path | None, typer.Option(help="A text or Markdown file to read, or - for standard input.")] = None,
    encoding: Annotated[str | None, typer.Option(help="The file's encoding, if it is not recognised.")] = None,
    voice: Annotated[str | None, typer.Option(help="A saved or built-in voice.")] = None,
    reference: Annotated[Path | None, typer.Option(help="A clip of the voice to speak in.")] = None,
    transcript: Annotated[str | None, typer.Option(help="What the --reference clip says.")] = None,
    instructions: Annotated[str | None, typer.Option(help="A style, such as 'calm and slow' (VoxCPM2).")] = None,
    speed: Annotated[float, typer.Option(help="From 0.25 to 4. The pitch stays.")] = 1.0,
    seed: options.Seed = None,
    subtitles: Annotated[Path | None, typer.Option(help="Also write this .srt or .vtt file.")] = None,
    format: Annotated[
        str | None, typer.Option(help=f"One of {', '.join(FORMATS)}. Default: by extension; wav for -.")
    ] = None,
    sample_rate: Annotated[int | None, typer.Option(help="Default: the model's.")] = None,
    normalize: Annotated[bool, typer.Option(help="Spell out numbers, and drop Markdown and emoji.")] = True,
    show_text: Annotated[bool, typer.Option("--show-text", help="Print the segments, and speak nothing.")] = False,
    model: options.Model = "demo",
    devices: options.Devices = None,
    dtype: options.DType = "auto",
    quantization: options.Quantization = None,
    kernels: options.Kernels = "auto",
    voices_dir: options.VoicesDir = None,
) -> None:
    """Speak a sentence or a book into an audio file."""
    options.refuse_file_name(text, "To speak what it holds, use --file.")
    options.refuse_file_name(transcript, options.TRANSCRIPT_ADVICE)
    text = _read_text(text, file, encoding)
    check_text(text)
    if not instructions and (style := asyncio.run(take_style(text))[0]):
        options.note(f"VoxCPM2 takes the opening ({textwrap.shorten(style, 60)}) as a style, and does not speak it.")
    if show_text:
        return asyncio.run(_show_text(text, normalize))

    # Whatever can be refused is refused before the model loads.
    if output is None:
        raise InvalidRequestError("Name the output, as in -o speech.mp3.")
    format = format or ("wav" if str(output) == "-" else format_of_path(output))
    output_rate(format, 24_000, sample_rate)
    check_speed(speed)
    subtitle_format = _subtitle_format(subtitles) if subtitles else "srt"
    _check_distinct(file=file, reference=reference, output=output, subtitles=subtitles)
    chosen_voice = _choose_voice(voice, reference, transcript, VoiceStore(voices_folder(voices_dir)))

    with contextlib.ExitStack() as stack:
        subtitle_file = stack.enter_context(open_output(subtitles))[0] if subtitles else None
        audio_file, is_stream = stack.enter_context(open_output(output))
        settings = {"dtype": dtype, "quantization": quantization, "kernels": kernels, "voices_dir": voices_dir}
        with options.start_engine(model, devices=devices, **settings) as engine:
            rate = engine.get_model_info()["sample_rate"]
            speech = engine.generate(
                text,
                seed=seed,
                voice=chosen_voice,
                instructions=instructions,
                speed=speed,
                normalize=normalize,
                buffered=not is_stream,
            )
            with contextlib.closing(_with_progress(speech, text, speed)) as chunks:
                (_write_stream if is_stream else _write_file)(chunks, audio_file, format, rate, sample_rate)
        if subtitle_file:
            subtitle_file.write(format_subtitles(speech.segments, subtitle_format).encode())
    if speech.finish_reason == "length":
        options.note("Warning: the model did not stop by itself in every segment. Listen, or try another --seed.")
    if not is_stream:
        options.note(f"Wrote {output}: {speech.segments[-1].end:.1f} s of speech, seed {speech.seed}.")


def _read_text(text: str | None, file: Path | None, encoding: str | None) -> str:
    if text is not None and file is not None:
        raise InvalidRequestError("Give either the text or --file, not both.")
    if text not in (None, "-"):
        return str(text)
    if text is None and file is None and (sys.stdin is None or sys.stdin.isatty()):
        raise InvalidRequestError('Give the text, as in: voxpool say "Hello." -o hello.mp3')
    name = "Standard input" if file is None or str(file) == "-" else str(file)
    try:
        with sys.stdin.buffer if file is None or str(file) == "-" else file.open("rb") as source:
            data = source.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidRequestError(f"Cannot read {name}: {error.strerror}.") from None
    if len(data) > _MAX_FILE_BYTES:
        raise InvalidRequestError(f"{name} is larger than the limit of {_MAX_FILE_BYTES >> 20} MiB.")
    return decode_text(data, name, encoding)


async def _show_text(text: str, normalize: bool) -> None:
    with contextlib.closing(NumberReader()) as numbers:
        async for line in read_lines(text, MAX_SECONDS, numbers if normalize else None):
            if line.pause.exact:
                print(f'<break time="{line.pause.seconds:g}s"/>')
            if line.spoken:
                print(line.sentence)


def _subtitle_format(path: Path) -> Literal["srt", "vtt"]:
    if path.suffix.lower() not in (".srt", ".vtt"):
        raise InvalidRequestError("The name given to --subtitles must end in .srt or .vtt.")
    return "srt" if path.suffix.lower() == ".srt" else "vtt"


def _check_distinct(**paths: Path | None) -> None:
    flags: dict[str, str] = {}
    for flag, path in paths.items():
        if path and str(path) != "-" and (other := flags.setdefault(os.path.realpath(path), flag)) != flag:
            raise InvalidRequestError(f"--{other} and --{flag} are the same file, {path}, which would be overwritten.")


def _choose_voice(name: str | None, clip: Path | None, transcript: str | None, saved: VoiceStore) -> str | Voice | None:
    if name is not None and clip:
        raise InvalidRequestError("Give either --voice or --reference, not both.")
    if transcript and not clip:
        raise InvalidRequestError("--transcript needs --reference.")
    if name is not None and name not in BUILTIN_VOICES and saved.stamp(name) is None:
        raise unknown_voice(saved, name)
    return voice_from_clip(clip, transcript, EngineConfig.checked()) if clip else name


def _with_progress(speech: Speech, text: str, speed: float) -> Generator[Waveform, None, None]:
    """Progress is counted in the text's estimated seconds, so that it is even whatever the script."""
    columns = (progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeRemainingColumn(), "left")
    console = Console(stderr=True)
    bar = progress.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, redirect_stdout=False
    )
    sample = text[:: 1 + len(text) // 50_000]
    task = bar.add_task("", total=estimate_seconds(sample) * len(text) / len(sample))
    num_done, seconds_done = 0, 0.0
    with bar if console.is_terminal else contextlib.nullcontext():
        for chunk in speech:
            yield chunk
            *finished, current = speech.segments[num_done:]
            num_done += len(finished)
            seconds_done += sum(estimate_seconds(segment.text + " ") for segment in finished)
            within = min((current.end - current.start) * speed, estimate_seconds(current.text))
            bar.update(task, completed=seconds_done + within)


def _write_file(chunks: Iterable[Waveform], file: IO[bytes], format: str, rate: int, out_rate: int | None) -> None:
    writer = AudioFileWriter(file, format, rate, out_rate)
    for chunk in chunks:
        writer.write(chunk)
    writer.finish()


def _write_stream(chunks: Iterable[Waveform], file: IO[bytes], format: str, rate: int, out_rate: int | None) -> None:
    encoder = AudioEncoder(format, rate, out_rate)
    for chunk in chunks:
        file.write(encoder.encode(chunk))
        file.flush()
    file.write(encoder.finish())
    file.flush()
