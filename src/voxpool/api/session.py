"""A started model: its files, its tokenizer and its workers."""

import asyncio
import contextlib
import logging
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from voxpool.checkpoint.config import ModelConfig
from voxpool.checkpoint.files import download, vae_file, weight_files
from voxpool.config import EngineConfig
from voxpool.pool.devices import expand_all, probe_machine
from voxpool.pool.pool import Pool
from voxpool.text.tokenizer import Tokenizer

logger = logging.getLogger("voxpool")


@dataclass(frozen=True)
class Session:
    folder: Path
    model: ModelConfig
    config: EngineConfig
    tokenizer: Tokenizer
    pool: Pool


async def start_session(
    source: Path | str, config: EngineConfig, devices: list[str], on_pool: Callable[[Pool], None]
) -> Session:
    """`source` is a folder or a hub id. `on_pool` gets the pool as soon as it has workers to stop."""
    folder = source if isinstance(source, Path) else await asyncio.to_thread(download, source)
    model = ModelConfig.read(folder)
    weight_files(folder), vae_file(folder)  # a missing file is reported before any process starts
    if devices == ["all"]:
        devices = expand_all(await asyncio.to_thread(probe_machine))
    with _progress() as report:
        pool = Pool(folder, model, config, devices, report)
        on_pool(pool)
        try:
            tokenizer = await asyncio.to_thread(Tokenizer, folder, model.lm_config.vocab_size)
            await pool.wait_for_ready()
        except BaseException:
            await pool.stop()
            raise
    return Session(folder, model, config, tokenizer, pool)


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    """Start-up stages go to a line that disappears on a terminal, and otherwise to the log."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda stage: logger.info("%s", stage)
        return
    from rich.console import Console

    with Console(stderr=True).status("Starting") as status:
        yield status.update
