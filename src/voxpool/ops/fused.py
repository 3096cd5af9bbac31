"""The operations as Triton kernels, for 16-bit activations on Ampere and later."""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Any

import torch
import triton
from torch import Tensor

from voxpool.ops.kernels import attention, lora, matmul, rowwise, vae
from voxpool.ops.operands import FP8, LowRank, Matrix, Quantized, ResidualUnit, Tails, TokenBatch, is_fp8
from voxpool.ops.reference import Ops, residual_dtype
from voxpool.ops.tiles import Tile, choose_tile

_PREFETCH_BYTES = 16 << 20  # of a weight: more would push the running kernel's own out of the L2 cache
_WIDEST_FUSED_UNIT = 128


def _blocks(size: int, block: int) -> int:
    return -(-size // block)


def _block(size: int, least: int = 1) -> int:
    return max(least, 1 << (size - 1).bit_length())


def _unpack(matrix: Matrix) -> tuple[Tensor, Tensor | None]:
    return (matrix.values, matrix.scales) if isinstance(matrix, Quantized) else (matrix, None)


def _new_rows(rows: int, width: int, like: Tensor, fp8: bool) -> Matrix:
    if not fp8:
        return like.new_empty(rows, width)
    return Quantized(like.new_empty(rows, width, dtype=FP8), like.new_empty(rows, dtype=torch.float32), like.dtype)


class TritonOps(Ops):
    """On a CPU device, the kernels run in Triton's interpreter."""

    min_span: int | None = None
    pads_context = False

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        card = torch.cuda.get_device_properties(device) if self._on_gpu else None
        self.processors: int = card.multi_processor_count if card else 8
        self.overlap: bool = card is not None and card.major >= 9
        self._compiling: set[Any] | None = None

    def compile(self, dry_run: Callable[[], None]) -> None:
        """Launch nothing during `dry_run`, and compile on all cores: one at a time would dominate a cold start."""
        with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as executor:
            kernels: set[Any] = set()
            self._compiling = kernels
            try:
                with triton.AsyncCompileMode(executor):
                    dry_run()
            finally:
                self._compiling = None
            device = torch.cuda.current_device()

            def build_launcher(kernel: Any) -> object:
                torch.cuda.set_device(device)
                return (kernel.result() if hasattr(kernel, "result") else kernel).run

            list(executor.map(build_launcher, kernels))

    def _launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        options |= {"OVERLAP": self.overlap, "launch_pdl": self.overlap}
        if self._compiling is None:
            kernel[grid](*args, **options)
        else:
            self._compiling.add(kernel.warmup(*args, grid=grid, **options))

    def _tile(self, x: Matrix, weight: Matrix, kind: str) -> Tile | None:
        (columns, depth), size = weight.shape, _unpack(weight)[0].itemsize
        return None if columns % 32 else choose_tile(x.shape[0], columns, depth, kind, size, self.processors)

    def linear(self, x: Matrix, weight: Matrix) -> Tensor:
        tile = self._tile(x, weight, "linear")
        return self.matmul(x, weight, tile, weight.dtype)[0] if tile else super().linear(x, weight)

    def branch(self, x: Matrix, weight: Matrix) -> Tensor:
        if (tile := self._tile(x, weight, "branch")) is None:
            return super().branch(x, weight)
        return self.matmul(x, weight, tile, residual_dtype(weight.dtype) if tile.splits == 1 else torch.float32)

    def gated(self, x: Matrix, weight: Matrix, to_fp8: bool = False) -> Matrix:
        if (tile := self._tile(x, weight, "gated")) is None:
            return self.swiglu(super().linear(x, weight), to_fp8)
        out = self.matmul(x, weight, tile, weight.dtype, gated=True)[0]
        return self.to_fp8(out) if to_fp8 else out

    def matmul(self, x: Matrix, weight: Matrix, tile: Tile, dtype: torch.dtype, gated: bool = False) -> Tensor:
        if is_fp8(weight) and isinstance(x, Tensor):
            x = self.to_fp8(x)
        (inputs, input_scales), (weights, weight_scales) = _unpack(x), _unpack(weight)
        (rows, depth), columns = inputs.shape, len(weights)
        out = inputs.new_empty(tile.splits, rows, columns // 2 if gated else columns, dtype=dtype)
        split_depth = depth // tile.splits
        prefetch_depth = min(split_depth, _PREFETCH_BYTES // (columns * tile.splits * weights.itemsize)) // 256 * 256
        self._launch(
            matmul.matmul,
            (_blocks(rows, tile.rows), _blocks(columns, tile.columns), tile.splits),
            *(inputs, input_scales, weights, weight_scales, out, rows, columns, depth, split_depth),
            0 if depth % 16 else prefetch_depth,
            GATED=gated,
            EVEN=split_depth % tile.depth == 0,
            BLOCK_M=tile.rows,
            BLOCK_N=tile.columns,
            BLOCK_K=tile.depth,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        return out

    def _activate(self, x: Tensor, gated: bool, to_fp8: bool) -> Matrix:
        width = x.size(1) // 2 if gated else x.size(1)
        out, block = _new_rows(len(x), width, x, to_fp8), _block(width)
        warps = 8 if block > 2048 else 4
        self._launch(rowwise.activate, (len(x),), x, *_unpack(out), width, GATED=gated, BLOCK=block, num_warps=warps)
        return out

    def to_fp8(self, x: Tensor) -> Quantized:
        out = self._activate(x, gated=False, to_fp8=True)
        assert isinstance(out, Quantized)
        return out

    def swiglu(self, x: Tensor, to_fp8: bool = False) -> Matrix:
        return self._activate(x, gated=True, to_fp8=to_fp8)

    def add_norm(
        self, residual: Tensor, branch: Tensor | None, scale: float, weight: Tensor, eps: float, to_fp8: bool = False
    ) -> tuple[Tensor, Matrix]:
        rows, width = residual.shape
        new_residual = residual if branch is None else torch.empty_like(residual)
        out = _new_rows(rows, width, weight, to_fp8)
        arguments = (residual, branch, weight, new_residual, *_unpack(out), rows, width, scale, eps)
        parts = 0 if branch is None else len(branch)
        self._launch(rowwise.add_norm, (rows,), *arguments, PARTS=parts, BLOCK=_block(width))
        return new_residual, out

    def guided_step(self, x: Tensor, velocities: Tensor, guidance: Tensor, dt: float) -> tuple[Tensor, Tensor]:
        rows, size = x.shape
        out = torch.empty_like(x), velocities.new_empty(rows, size)
        self._launch(rowwise.guided_step, (rows,), x, velocities, guidance, *out, dt, size, BLOCK=_block(size))
        return out

    def add_low_rank(self, out: Tensor, x: Tensor, low_rank: LowRank, adapters: Tensor) -> None:
        columns = math.gcd(256, *low_rank.part_sizes)
        if columns < 16:
            return super().add_low_rank(out, x, low_rank, adapters)
        (_, ranks, depth), (_, width, rank) = low_rank.down.shape, low_rank.up.shape
        groups, group_size = len(adapters), len(x) // len(adapters)
        low, rows = x.new_empty(len(x), ranks), _block(group_size, 16)
        arguments = (x, low_rank.down, adapters, low, group_size, depth, ranks)
        self._launch(
            lora.shrink, (groups, ranks // 16), *arguments, BLOCK_M=rows, BLOCK_K=256, num_warps=2, num_stages=4
        )
        columns = min(columns, max(16, 16384 // rank))
        part_starts = [*accumulate(low_rank.part_sizes), width][:2]
        arguments = (low, low_rank.up, adapters, out, group_size, width, ranks)
        self._launch(lora.expand, (groups, width // columns), *arguments, *part_starts, rank, rows, columns)

    def local_attention(self, qkv: Tensor, rope: Tensor, heads: int, queries: range) -> Tensor:
        sequences, length, all_heads, dim = qkv.shape
        kv_heads = (all_heads - heads) // 2
        group, block = heads // kv_heads, 32
        out = qkv.new_empty(sequences * len(queries), heads * dim)
        self._launch(
            attention.local_attention,
            (sequences, kv_heads, _blocks(len(queries) * group, block)),
            *(qkv, rope, out, length, queries.start, len(queries), kv_heads, group, dim),
            BLOCK_Q=block,
            BLOCK_KV=_block(length, 16),
            num_warps=2,
        )
        return out

    def _rotate_and_store(self, qkv: Tensor, rope: Tensor | None, cache: Tensor, batch: TokenBatch) -> Tensor:
        _, page_size, _, kv_heads, dim = cache.shape
        heads, table = qkv.size(1) - 2 * kv_heads, batch.page_table
        arguments = (qkv, rope, cache, batch.slots, batch.positions, table, table.size(1))
        self._launch(
            attention.rotate_and_store, (len(qkv),), *arguments, heads, kv_heads, dim, page_size, _block(qkv.size(1))
        )
        return qkv[:, :heads]

    def _attend_loose(self, q: Tensor, cache: Tensor, batch: TokenBatch) -> Tensor:
        _, page_size, _, kv_heads, dim = cache.shape
        out, group, table = q.new_empty(len(q), q.size(1) * dim), q.size(1) // kv_heads, batch.page_table
        self._launch(
            attention.paged_attention,
            (len(q), kv_heads),
            *(q, cache, out, batch.slots, batch.positions, table, table.size(1), q.stride(0)),
            *(kv_heads, group, dim, page_size),
            BLOCK_GROUP=_block(group, 16),
            BLOCK_KV=128,
            num_stages=2,
        )
        return out

    def _convolve(self, x: Tensor, tails: Tails, dilation: int, channels: int, **parts: Any) -> None:
        rows, length, width = x.shape
        steps = min(max(64, 4096 // channels), _block(length, 16))
        absent = dict.fromkeys(("alpha_in", "alpha_out", "pointwise", "bias", "skip"))
        self._launch(
            vae.convolve,
            (_blocks(length, steps), _blocks(width, channels), rows),
            x,
            **(absent | parts),
            **{"tails": tails.store, "read": tails.read, "write": tails.write, "length": length, "dilation": dilation},
            WIDTH=width,
            TO_WAVEFORM=parts["out"].ndim == 2,
            FAST=self._on_gpu,
            BLOCK_T=steps,
            BLOCK_C=channels,
            num_warps=8,
        )

    def depthwise(self, x: Tensor, taps: Tensor, bias: Tensor, tails: Tails) -> Tensor:
        out = torch.empty_like(x)
        self._convolve(x, tails, 1, 64, taps=taps, taps_bias=bias, out=out)
        return out

    def residual_unit(self, x: Tensor, unit: ResidualUnit, tails: Tails) -> Tensor:
        width, out = x.size(2), torch.empty_like(x)
        parts = {name: getattr(unit, name) for name in ("alpha_in", "taps", "taps_bias", "alpha_out", "bias")}
        if width <= _WIDEST_FUSED_UNIT:
            self._convolve(x, tails, unit.dilation, _block(width, 16), pointwise=unit.pointwise, out=out, **parts)
            return out
        skip = torch.empty_like(x)
        self._convolve(x, tails, unit.dilation, 64, out=out, skip=skip, **parts)
        skip.view(-1, width).addmm_(out.view(-1, width), unit.pointwise.T)
        return skip

    def snake_pairs(self, x: Tensor, scale: Tensor, shift: Tensor, alpha: Tensor, tails: Tails) -> Tensor:
        rows, length, width = x.shape
        out = x.new_empty(rows, length, 2 * width)
        arguments = (x, scale, shift, alpha, out, tails.store, tails.read, tails.write, length, width)
        grid = (_blocks(length, 32), _blocks(width, 64), rows)
        self._launch(vae.snake_pairs, grid, *arguments, FAST=self._on_gpu, BLOCK_T=32, BLOCK_C=64)
        return out

    def waveform(self, x: Tensor, alpha: Tensor, taps: Tensor, bias: Tensor, tails: Tails) -> Tensor:
        out = x.new_empty(x.shape[:2], dtype=torch.float32)
        self._convolve(x, tails, 1, _block(x.size(2)), alpha_in=alpha, taps=taps, taps_bias=bias, out=out)
        return out


class FlashOps(TritonOps):
    """Long prefill chunks attend through flash-attn, which reads each key once for many queries."""

    min_span: int | None = 256

    def _attend_span(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        from flash_attn import flash_attn_func

        out: Tensor = flash_attn_func(q[None], k[None], v[None], causal=True)
        return out.reshape(len(q), -1)
