"""Running the scheduler's plans on a device. On a CUDA card, launching a step never waits for it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from voxpool.worker.devices.base import Device
from voxpool.worker.model.noise import patch_noise
from voxpool.worker.model.vae import VAEDecoder
from voxpool.worker.model.voxcpm import SpeechModel
from voxpool.worker.ops.operands import TokenBatch, TokenRun
from voxpool.worker.runtime.attention import AttentionReader, StepAttention
from voxpool.worker.runtime.buckets import Buckets, round_up
from voxpool.worker.runtime.graphs import Arguments, Stage
from voxpool.worker.runtime.staging import BufferLayout, Indices, StagedStep, Stager
from voxpool.worker.scheduler.plan import PAGE_SIZE, StepPlan, StepResult

STEPS_IN_FLIGHT = 2

# A row of a step's results holds its patch, and then these two numbers.
_STOP = -2
_PEAK = -1


class _HostBuffers:
    """One step's memory on the host, which the device reads and writes until `done`."""

    def __init__(self, layout: BufferLayout, device: Device) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, pin_memory=device.is_asynchronous)

        model = layout.model
        rows = layout.capacity.step_rows
        self.indices = Indices(layout, torch.device("cpu"), pinned=device.is_asynchronous)
        self.uploads = zeros(layout.max_uploads, model.patch_size, model.feat_dim)
        self.page_tables = zeros(rows, layout.table_width, dtype=torch.int64)
        self.results = zeros(rows, model.patch_size * model.feat_dim + 2)
        self.audio = zeros(rows, model.patch_samples)
        self.done = device.new_event()


@dataclass(frozen=True)
class LaunchedStep:
    """A step that the device has been given, and may still be working on."""

    plan: StepPlan
    num_rows: int
    host: _HostBuffers
    attention: StepAttention | None

    def is_done(self) -> bool:
        """Return whether `wait` would return at once."""
        return self.host.done is None or self.host.done.query()

    def wait(self) -> tuple[StepResult, NDArray[np.float32]]:
        """Wait for the step, and return its results and its audio `[rows, samples]`.

        The audio is a view, which is valid until the next launch.
        """
        if self.host.done is not None:
            self.host.done.synchronize()
        rows = self.host.results[: self.num_rows].numpy()
        result = StepResult(
            patches=[patch.tobytes() for patch in rows[:, :_STOP]],
            stops=(rows[:, _STOP] > 0).tolist(),
            peaks=rows[:, _PEAK].tolist(),
        )
        if self.attention:
            result.attention = self.attention.by_row()
        return result, self.host.audio[: self.num_rows].numpy()


class Runner:
    """Owns all state on the device, and runs steps on it.

    A step has four stages: the patch encoder, the two LMs, the flow and the audio decoder. If the runner is
    `bucketed`, each stage is padded to one of a few sizes, so that it can be replayed as a graph.
    """

    def __init__(
        self,
        model: SpeechModel,
        decoder: VAEDecoder,
        layout: BufferLayout,
        device: Device,
        *,
        bucketed: bool,
        caching: bool,
    ) -> None:
        self.model = model
        self.decoder = decoder
        self.layout = layout
        self.capacity = layout.capacity  # It has no pages until `allocate_cache`.
        self.stager = Stager(layout, caching)
        self._device = device
        self._buckets = Buckets.choose(layout, decoder.ops.pads_context) if bucketed else Buckets()
        self._hosts = itertools.cycle([_HostBuffers(layout, device) for _ in range(STEPS_IN_FLIGHT)])
        self._attention = AttentionReader(model, layout.capacity.step_rows, device)
        self._allocate_buffers()
        self._build_stages()
        # With nothing but padding in the index arrays, any stage can be rehearsed.
        self._upload(StepPlan([]))
        self._decode_indices[1] = layout.fresh_state

    def _allocate_buffers(self) -> None:
        """Create the tensors that the stages read and write."""

        def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=self._device.torch_device)

        layout = self.layout
        config = self.model.config
        dtype = self.model.dtype
        width = config.base_lm.width
        self._indices = Indices(layout, self._device.torch_device)
        self._decode_indices = torch.zeros_like(self._indices.decode[0])
        self.cache = zeros(*self.model.cache_shape(1, PAGE_SIZE), dtype=dtype)
        self._page_table = zeros(self.capacity.slots + 1, layout.table_width, dtype=torch.int64)
        self._patches = zeros(layout.zero_row + 1 + layout.max_uploads, config.patch_size, config.feat_dim)
        self._embeddings = zeros(layout.zero_row + 1 + layout.cached_embeddings, width, dtype=dtype)
        self.lm_outputs = zeros(2, self.capacity.step_tokens, width, dtype=dtype)
        self._decoder_states = self.decoder.new_states(layout.fresh_state + 1)
        self._results = zeros(self.capacity.step_rows, config.patch_size * config.feat_dim + 2)
        self._audio = zeros(self.capacity.step_rows, config.patch_samples)

    def _build_stages(self) -> None:
        """Create the four stages, each with the arguments that it will have a graph for."""
        buckets = self._buckets
        # Steps without adapters or watches have graphs of their own, so that those cost nothing while unused.
        adapted = (False, True) if self.model.adapter_sites else (False,)
        lm_variants = [
            (tokens, context, (), has_adapters, watched)
            for (tokens, context), has_adapters, watched in itertools.product(buckets.lm_sizes, adapted, (False, True))
        ]
        self._encode = Stage(self._encode_patches, itertools.product(buckets.patches, adapted))
        self._lms = Stage(self._run_lms, lm_variants)
        self._flow = Stage(self._draw_patches, itertools.product(buckets.rows, adapted))
        # The next step needs a patch but not its audio, so the decoder runs beside that step's encoder and LMs.
        self._decode = Stage(self._decode_audio, itertools.product(buckets.rows), self._device.new_stream())
        self.stages = {"encoder": self._encode, "lms": self._lms, "flow": self._flow, "decoder": self._decode}

    def allocate_cache(self, pages: int) -> None:
        """Replace the one scratch page that rehearsals use with the real KV cache."""
        self.cache = self.cache.new_empty(self.model.cache_shape(pages + 1, PAGE_SIZE))
        self.capacity = replace(self.capacity, pages=pages)

    def rehearsals(self) -> Iterator[tuple[Stage, Arguments]]:
        """Yield each stage with the arguments at which it needs the most memory."""
        ops = self.decoder.ops
        adapted = bool(self.model.adapter_sites)
        rows = self.capacity.step_rows
        tokens = self.capacity.step_tokens
        context = self.layout.max_positions
        yield self._encode, (tokens, adapted)
        yield self._lms, (rows if ops.pads_context else tokens, context, (), adapted, True)
        if ops.pads_context and self._buckets.lm_sizes:
            yield self._lms, (*max(self._buckets.lm_sizes), (), adapted, True)
        if ops.min_run is not None:
            runs = (TokenRun(first=0, count=tokens, slot=0, context=context),) if tokens <= context else ()
            yield self._lms, (tokens, 1, runs, adapted, True)
        yield self._flow, (rows, adapted)
        yield self._decode, (rows,)

    def launch(self, plan: StepPlan) -> LaunchedStep:
        """Start a step. At most `STEPS_IN_FLIGHT` steps may be launched and not yet waited for.

        The caller must first have copied the plan's `adapter_loads` to the device.
        """
        step, host = self._upload(plan)
        buckets = self._buckets
        rows = step.num_rows
        watched = any(chunk.request.watch for chunk in plan.rows)
        if step.num_encoded:
            self._encode(round_up(step.num_encoded, buckets.patches), step.has_adapters)
        if step.num_tokens:
            tokens = step.num_tokens if step.runs else round_up(step.num_tokens, buckets.tokens)
            self._lms(tokens, round_up(step.context, buckets.contexts), step.runs, step.has_adapters, watched)
        if rows:
            self._decode.join()  # The flow overwrites the patches and results that the last step's decoder uses.
            self._flow(round_up(rows, buckets.rows), step.has_adapters)
            self._decode_primers(step)
        attention = self._attention.read(plan.rows, self.cache, self._page_table) if watched else None
        with self._decode.fork():
            if rows:
                self._decode(round_up(rows, buckets.rows))
                self._copy(host.results[:rows], self._results[:rows])
                self._copy(host.audio[:rows], self._audio[:rows])
            if host.done is not None:
                host.done.record()
        return LaunchedStep(plan, rows, host, attention)

    def _decode_primers(self, step: StagedStep) -> None:
        """Run all of the decoder's passes but the last, and set the indices for that one.

        These passes read uploads, which the next step overwrites at its start. So only the last pass may run late.
        """
        last = len(step.decode_passes) - 1
        for index in range(last):
            self._decode_indices.copy_(self._indices.decode[index])
            self._decode(round_up(step.decode_passes[index], self._buckets.rows))
        self._decode_indices.copy_(self._indices.decode[last])

    def _upload(self, plan: StepPlan) -> tuple[StagedStep, _HostBuffers]:
        """Write the plan's index arrays, patches and page tables, and copy them to the device."""
        host = next(self._hosts)
        step = self.stager.stage(plan, host.indices, self._min_run(plan))
        self._copy(self._indices.buffer, host.indices.buffer)
        if step.uploads:
            uploads = host.uploads[: len(step.uploads)]
            uploads.numpy().reshape(-1)[:] = np.frombuffer(b"".join(step.uploads), np.float32)
            first = self.layout.zero_row + 1
            self._copy(self._patches[first : first + len(uploads)], uploads)
        admitted = [(chunk.slot, chunk.pages) for chunk in plan.chunks if chunk.pages]
        for index, (slot, pages) in enumerate(admitted):
            host.page_tables.numpy()[index, : len(pages)] = pages
            self._copy(self._page_table[slot], host.page_tables[index])
        return step, host

    def _min_run(self, plan: StepPlan) -> int | None:
        """Return the length from which this step's chunks are attended as runs, or None if none should be.

        A run costs the device less than as many loose tokens, but takes the step's LMs out of their graph.
        """
        ops = self.decoder.ops
        if ops.pads_context and plan.chunks:
            tokens = sum(chunk.num_positions for chunk in plan.chunks)
            context = max(chunk.start + chunk.num_positions for chunk in plan.chunks)
            if self._buckets.has_lm_size(tokens, context):
                return None
        return ops.min_run

    def _copy(self, target: Tensor, source: Tensor) -> None:
        """Copy between the device and a step's host buffers."""
        target.copy_(source, non_blocking=self._device.is_asynchronous)

    def _arrays(self, size: int, *names: str) -> list[Tensor]:
        """Return the first `size` entries of each of the named index arrays on the device."""
        return [self._indices.arrays[name][:size] for name in names]

    def _encode_patches(self, size: int, adapted: bool) -> None:
        """Embed the patches that the LMs will read in this step."""
        sources, targets, adapters = self._arrays(size, "encode_source", "encode_target", "encode_adapter")
        self._embeddings[targets] = self.model.embed_patches(self._patches[sources], adapters if adapted else None)

    def _run_lms(self, size: int, context: int, runs: tuple[TokenRun, ...], adapted: bool, watched: bool) -> None:
        """Run both LMs over the step's positions, and keep their outputs for the flow."""
        ids, embedding_rows, adapters = self._arrays(size, "token_id", "token_embedding", "token_adapter")
        slots, positions, row_tokens = self._arrays(size, "token_slot", "token_position", "row_token")
        on_qkv = self._attention.keeper(row_tokens) if watched else None
        batch = TokenBatch(slots, positions, self._page_table, context, runs, on_qkv)
        is_patch = embedding_rows != self.layout.zero_row
        base_output, residual_output = self.model.run_lms(
            ids, self._embeddings[embedding_rows], is_patch, self.cache, batch, adapters if adapted else None
        )
        self.lm_outputs[0, :size] = base_output
        self.lm_outputs[1, :size] = residual_output

    def _draw_patches(self, size: int, adapted: bool) -> None:
        """Draw each row's next patch, and ask the stop head whether it is the last."""
        tokens, slots, previous_rows = self._arrays(size, "row_token", "row_slot", "row_previous")
        keys, patch_indices, adapters = self._arrays(size, "row_noise_key", "row_patch_index", "row_adapter")
        temperatures, guidance = self._arrays(size, "row_temperature", "row_guidance")
        base_output, residual_output = self.lm_outputs[:, tokens]
        previous = self._patches[previous_rows]
        noise = patch_noise(keys, patch_indices, previous[0].numel()) * temperatures[:, None]
        patches = self.model.flow(
            base_output, residual_output, previous, noise.view(previous.shape), guidance, adapters if adapted else None
        )
        self._patches[slots] = patches
        self._results[:size, :_STOP] = patches.flatten(1)
        self._results[:size, _STOP] = self.model.wants_stop(base_output)

    def _decode_audio(self, size: int) -> None:
        """Decode one patch for each row, and note the largest magnitude in its audio."""
        sources, read, write = self._decode_indices[:, :size]
        audio = self.decoder(self._patches[sources], self._decoder_states, read, write)
        self._audio[:size] = audio
        self._results[:size, _PEAK] = torch.linalg.vector_norm(audio, float("inf"), dim=1)
