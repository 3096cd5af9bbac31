"""The operations as Triton kernels, for 16-bit models on Ampere and later. `Ops` says what each computes."""

import math

import torch
from torch import Tensor

from voxpool.config import Quantization
from voxpool.worker.ops.kernels import attention, rowwise
from voxpool.worker.ops.launcher import unpack
from voxpool.worker.ops.operands import TokenBatch
from voxpool.worker.ops.quantized import ROTATION_BLOCK, Matrix, format_of
from voxpool.worker.ops.tiles import block_size, choose_row_block, count_blocks
from voxpool.worker.ops.triton_adapters import TritonAdapters
from voxpool.worker.ops.triton_decoder import TritonDecoder


class TritonOps(TritonAdapters, TritonDecoder):
    """Adds the kernels for norms, attention and the flow's step to those of the linear layers and the decoder."""

    min_run: int | None = None
    pads_context = False

    def add_norm(
        self,
        residual: Tensor,
        branch: Tensor | None,
        scale: float,
        weight: Tensor,
        eps: float,
        quantize: Quantization | None = None,
    ) -> tuple[Tensor, Matrix]:
        """Return the residual stream plus `scale` times the branch, and the RMS norm of that sum."""
        rows, width = residual.shape
        new_residual = residual if branch is None else torch.empty_like(residual)
        out = self._new_rows(rows, width, weight, quantize)
        block = choose_row_block(rows, width, self.card, "add_norm", format_of(out) == "int8")
        self._launch(
            rowwise.add_norm,
            (count_blocks(rows, block.rows),),
            *(residual, branch, weight, self._hadamard_for(out), new_residual, *unpack(out), rows, width, scale, eps),
            PARTS=0 if branch is None else len(branch),
            FAST=self._on_gpu,
            ROWS=block.rows,
            BLOCK=block.columns,
            num_warps=block.warps,
        )
        return new_residual, out

    def guided_step(
        self, x: Tensor, velocities: Tensor, guidance: Tensor, dt: float, earlier: Tensor | None, earlier_dt: float
    ) -> tuple[Tensor, Tensor]:
        """Return `x` after one guided step, in float32 and in the velocities' dtype, and overwrite `earlier`."""
        rows, size = x.shape
        moved = torch.empty_like(x)
        rounded = velocities.new_empty(rows, size)
        arguments = (x, velocities, guidance, earlier, moved, rounded, dt, earlier_dt, size)
        self._launch(rowwise.guided_step, (rows,), *arguments, BLOCK=block_size(size))
        return moved, rounded

    def local_attention(
        self, qkv: Tensor, rope: Tensor, heads: int, queries: range, quantize: Quantization | None = None
    ) -> Matrix:
        """Attend within each short sequence of `qkv`, from the tokens in `queries`."""
        sequences, length, all_heads, dim = qkv.shape
        kv_heads = (all_heads - heads) // 2
        heads_per_key = heads // kv_heads
        if quantize == "int8" and dim % ROTATION_BLOCK:
            quantize = None
        # In int8, a block's heads share their scales, and the next product is fastest with 512 columns in a group.
        block_heads = math.gcd(heads_per_key, 512 // dim if quantize == "int8" else 4)
        out = self._new_rows(sequences * len(queries), heads * dim, qkv, quantize, group=block_heads * dim)
        self._launch(
            attention.local_attention,
            (heads // block_heads, sequences),
            *(qkv, rope, self._hadamard_for(out), *unpack(out), length, queries.start, len(queries)),
            KV_HEADS=kv_heads,
            GROUP=heads_per_key,
            DIM=dim,
            FAST=self._on_gpu,
            BLOCK_HEADS=block_heads,
            BLOCK_TOKENS=block_size(length, 16),
            BLOCK_VALUES=block_size(kv_heads * dim),
        )
        return out

    def paged_attention(
        self, qkv: Tensor, rope: Tensor | None, cache: Tensor, batch: TokenBatch, quantize: Quantization | None = None
    ) -> Matrix:
        """Store the tokens' keys and values, then attend causally. Without runs, the kernel can write int8."""
        if quantize == "int8" and not batch.runs and qkv.size(2) % ROTATION_BLOCK == 0:
            return self._launch_paged_attention(self._rotate_and_store(qkv, rope, cache, batch), cache, batch, quantize)
        return super().paged_attention(qkv, rope, cache, batch)

    def _rotate_and_store(self, qkv: Tensor, rope: Tensor | None, cache: Tensor, batch: TokenBatch) -> Tensor:
        """Apply RoPE, write the keys and values to the cache, and return the queries, rotated in place in `qkv`."""
        _, page_size, _, kv_heads, dim = cache.shape
        heads = qkv.size(1) - 2 * kv_heads
        self._launch(
            attention.rotate_and_store,
            (len(qkv),),
            *(qkv, rope, cache, batch.slots, batch.positions, batch.page_table, batch.page_table.size(1)),
            HEADS=heads,
            KV_HEADS=kv_heads,
            DIM=dim,
            PAGE=page_size,
            BLOCK_HEADS=block_size(qkv.size(1)),
        )
        return qkv[:, :heads]

    def _attend_loose(self, q: Tensor, cache: Tensor, batch: TokenBatch) -> Tensor:
        """Attend from each token that is in no run to its sequence's pages."""
        return unpack(self._launch_paged_attention(q, cache, batch, None))[0]

    def _launch_paged_attention(
        self, q: Tensor, cache: Tensor, batch: TokenBatch, quantize: Quantization | None
    ) -> Matrix:
        """Launch the kernel that attends from single tokens, and return its result. `quantize` is "int8" or None."""
        _, page_size, _, kv_heads, dim = cache.shape
        tokens, heads, _ = q.shape
        heads_per_key = heads // kv_heads
        out = self._new_rows(tokens, heads * dim, q, quantize, group=heads_per_key * dim)
        self._launch(
            attention.paged_attention,
            (tokens, kv_heads),
            *(q, cache, self._hadamard_for(out), *unpack(out)),
            *(batch.slots, batch.positions, batch.page_table, batch.page_table.size(1), q.stride(0)),
            KV_HEADS=kv_heads,
            GROUP=heads_per_key,
            DIM=dim,
            PAGE=page_size,
            BLOCK_GROUP=block_size(heads_per_key, 16),
            BLOCK_KV=128,
            num_stages=2,
        )
        return out


class FlashOps(TritonOps):
    """Long prefill chunks attend through flash-attn, which reads each key once for many queries."""

    min_run: int | None = 256

    def _attend_run(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attend causally from consecutive tokens that end their sequence."""
        from flash_attn import flash_attn_func

        out: Tensor = flash_attn_func(q[None], k[None], v[None], causal=True)
        return out.reshape(len(q), -1)
