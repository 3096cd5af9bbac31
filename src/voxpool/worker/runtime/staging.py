"""Turning a plan into the index arrays that the device reads.

Two tables on the device hold patches and their embeddings. In both, a slot's row has its latest patch. The row after
the slots' is zeros, and the rows after that hold patches that came from the host.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from voxpool.checkpoint.config import ModelConfig
from voxpool.worker.ops.operands import TokenRun
from voxpool.worker.scheduler.plan import NO_ADAPTER, PAGE_SIZE, SCRATCH, Capacity, Chunk, StepPlan

# The index arrays: for each position that the LMs read, each patch to embed, and each row that draws a patch.
_TOKEN_FIELDS = ("token_id", "token_embedding", "token_slot", "token_position", "token_adapter")
_ENCODE_FIELDS = ("encode_source", "encode_target", "encode_adapter")
_ROW_FIELDS = ("row_token", "row_slot", "row_previous", "row_noise_key", "row_patch_index", "row_adapter")
_ROW_FLOATS = ("row_temperature", "row_guidance")

_CACHED_EMBEDDINGS = 4096

Entry = tuple[int, ...]  # One value for each of a group's fields. Plain tuples are the quickest to make.


@dataclass(frozen=True)
class BufferLayout:
    """The sizes of the tables and index arrays."""

    model: ModelConfig
    capacity: Capacity
    max_positions: int

    @property
    def zero_row(self) -> int:
        """The row of both tables that stays zero."""
        return self.capacity.slots + 1

    @property
    def max_uploads(self) -> int:
        """The most patches that one step sends: each position's, and each row's previous patch and primer."""
        return self.capacity.step_tokens + self.capacity.step_rows * (1 + self.model.receptive_patches)

    @property
    def cached_embeddings(self) -> int:
        """The embeddings that are kept. It is more than one step can use, so that a step never evicts its own."""
        return max(_CACHED_EMBEDDINGS, 2 * self.capacity.step_tokens)

    @property
    def table_width(self) -> int:
        """The pages of the longest sequence."""
        return math.ceil(self.max_positions / PAGE_SIZE)

    @property
    def fresh_state(self) -> int:
        """The decoder state that stays zero. Before it, each slot has two, which its patches write in turn."""
        return 2 * (self.capacity.slots + 1)

    def padding(self) -> dict[str, int]:
        """Return, for each index array, the value that makes an entry harmless."""
        values = dict.fromkeys(_TOKEN_FIELDS + _ENCODE_FIELDS + _ROW_FIELDS + _ROW_FLOATS, SCRATCH)
        values |= dict.fromkeys(("token_adapter", "encode_adapter", "row_adapter"), NO_ADAPTER)
        values |= dict.fromkeys(("token_embedding", "encode_source", "row_previous"), self.zero_row)
        return values


class Indices:
    """All of a step's index arrays, as views of one buffer that moves in one copy."""

    def __init__(self, layout: BufferLayout, device: torch.device, pinned: bool = False) -> None:
        # Even lengths align every view to 16 bytes, so that kernels are compiled only once.
        rows = 2 * math.ceil(layout.capacity.step_rows / 2)
        tokens = 2 * math.ceil(layout.capacity.step_tokens / 2)
        passes = 1 + layout.model.receptive_patches
        sizes = dict.fromkeys(_TOKEN_FIELDS + _ENCODE_FIELDS, tokens)
        sizes |= dict.fromkeys(_ROW_FIELDS + _ROW_FLOATS, rows)
        sizes["decode"] = passes * 3 * rows
        self.buffer = torch.zeros(sum(sizes.values()), dtype=torch.int64, device=device, pin_memory=pinned)
        self.arrays: dict[str, Tensor] = dict(zip(sizes, self.buffer.split(list(sizes.values())), strict=True))
        for name in _ROW_FLOATS:
            self.arrays[name] = self.arrays[name].view(torch.float32)
        # For each pass of the decoder: its rows' patches, the states that they read, and those that they write.
        self.decode = self.arrays.pop("decode").view(passes, 3, rows)


@dataclass
class StagedStep:
    """What the host must know of a step once its arrays are written."""

    num_encoded: int = 0
    num_tokens: int = 0
    num_rows: int = 0
    context: int = 1  # The most positions that a loose token attends to.
    runs: tuple[TokenRun, ...] = ()
    has_adapters: bool = False
    uploads: list[bytes] = field(default_factory=list)
    decode_passes: list[int] = field(default_factory=list)  # The rows in each. The last makes the step's audio.


class Stager:
    """Writes each step's index arrays, and remembers which prompts' patches the device has already embedded."""

    def __init__(self, layout: BufferLayout, caching: bool) -> None:
        self._layout = layout
        self._caching = caching
        self._padding = layout.padding()
        # Each embedded patch's row, by its adapter and its bytes. The least recently used comes first.
        self._embedded: OrderedDict[tuple[int | None, bytes], int] = OrderedDict()
        self.cache_hits = 0

    def stage(self, plan: StepPlan, host: Indices, min_run: int | None) -> StagedStep:
        """Write the plan into `host`, and return its sizes and the patches to upload.

        Chunks of at least `min_run` positions become runs, after the loose tokens. The step must then be run, since its
        patches count as embedded from now on.
        """

        def is_run(chunk: Chunk) -> bool:
            return min_run is not None and chunk.num_positions >= min_run

        step = StagedStep(has_adapters=any(chunk.adapter is not None for chunk in plan.chunks))
        if not self._caching:
            self._embedded.clear()
        tokens: list[Entry] = []
        encodes: list[Entry] = []
        last_token_of_slot = {}
        for chunk in sorted(plan.chunks, key=is_run):
            first = len(tokens)
            self._add_positions(chunk, step, tokens, encodes)
            count = len(tokens) - first
            last_token_of_slot[chunk.slot] = len(tokens) - 1
            if is_run(chunk):
                step.runs += (TokenRun(first, count, chunk.slot, chunk.start + count),)
            else:
                step.context = max(step.context, chunk.start + count)

        rows = plan.rows
        sampling = [chunk.request.sampling for chunk in rows]
        self._write(host, _TOKEN_FIELDS, tokens)
        self._write(host, _ENCODE_FIELDS, encodes)
        self._write(host, _ROW_FIELDS, [self._row_entry(chunk, last_token_of_slot[chunk.slot], step) for chunk in rows])
        self._write(host, _ROW_FLOATS, [(each.temperature, each.cfg_value) for each in sampling])
        self._write_decode_passes(host, rows, step)
        step.num_encoded = len(encodes)
        step.num_tokens = len(tokens)
        step.num_rows = len(rows)
        return step

    def _add_positions(self, chunk: Chunk, step: StagedStep, tokens: list[Entry], encodes: list[Entry]) -> None:
        """Append the chunk's positions to `tokens`, and those of its patches that need embedding to `encodes`."""
        slot = chunk.slot
        if chunk.inputs is None:
            encodes.append((slot, slot, chunk.adapter_slot))
            tokens.append((0, slot, slot, chunk.start, chunk.adapter_slot))
            return
        for position, item in enumerate(chunk.inputs, chunk.start):
            if isinstance(item, int):
                tokens.append((item, self._layout.zero_row, slot, position, chunk.adapter_slot))
            else:
                row = self._embedding_row(item, chunk, step, encodes)
                tokens.append((0, row, slot, position, chunk.adapter_slot))

    def _upload(self, patch: bytes, step: StagedStep) -> int:
        """Send a patch with the step, and return its row in the table of patches."""
        step.uploads.append(patch)
        return self._layout.zero_row + len(step.uploads)

    def _embedding_row(self, patch: bytes, chunk: Chunk, step: StagedStep, encodes: list[Entry]) -> int:
        """Return the row that holds a patch's embedding, and have this step compute it if it is not there yet."""
        key = (chunk.adapter, patch)
        if key in self._embedded:
            self._embedded.move_to_end(key)
            self.cache_hits += 1
            return self._embedded[key]
        if len(self._embedded) == self._layout.cached_embeddings:
            _, row = self._embedded.popitem(last=False)
        else:
            row = self._layout.zero_row + 1 + len(self._embedded)
        self._embedded[key] = row
        encodes.append((self._upload(patch, step), row, chunk.adapter_slot))
        return row

    def _row_entry(self, chunk: Chunk, token: int, step: StagedStep) -> Entry:
        """Return the values of `_ROW_FIELDS` for a chunk whose last position is the step's `token`.

        If that position is a patch from the host, it is added to the step's uploads.
        """
        assert chunk.patch_index is not None
        previous = chunk.slot
        if chunk.inputs:
            last = chunk.inputs[-1]
            previous = self._layout.zero_row if isinstance(last, int) else self._upload(last, step)
        return token, chunk.slot, previous, chunk.request.noise_key, chunk.patch_index, chunk.adapter_slot

    def _write_decode_passes(self, host: Indices, rows: list[Chunk], step: StagedStep) -> None:
        """Write the decoder's passes. The last decodes every row's new patch, and those before it decode primers."""
        fresh = self._layout.fresh_state
        # The passes are counted back from the last, where all primers end.
        passes: list[list[Entry]] = [[] for _ in range(len(host.decode))]
        for chunk in rows:
            assert chunk.patch_index is not None
            sources = [self._upload(patch, step) for patch in chunk.primer or ()] + [chunk.slot]
            for back, source in enumerate(reversed(sources)):
                written_state = 2 * chunk.slot + (chunk.patch_index - back) % 2
                slots_other_state = written_state ^ 1
                is_first = chunk.primer is not None and back == len(chunk.primer)
                passes[back].append((source, fresh if is_first else slots_other_state, written_state))
        arrays = host.decode.numpy()
        used_passes = [entries for entries in reversed(passes) if entries]
        for index, entries in enumerate(used_passes):
            arrays[index] = [[self._layout.zero_row], [fresh], [SCRATCH]]
            arrays[index, :, : len(entries)] = np.array(entries).T
            step.decode_passes.append(len(entries))

    def _write(self, host: Indices, names: tuple[str, ...], entries: Sequence[tuple[float, ...]]) -> None:
        """Write each column of `entries` into the array of that name, and pad the rest of the array."""
        columns = list(zip(*entries, strict=True)) or [()] * len(names)
        for name, column in zip(names, columns, strict=True):
            array = host.arrays[name].numpy()
            array[: len(column)] = column
            array[len(column) :] = self._padding[name]
