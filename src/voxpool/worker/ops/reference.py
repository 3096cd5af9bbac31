"""Every operation in plain PyTorch. Kernels are tested against these, and they run wherever Triton does not.

A small step's time goes into launching kernels, so each operation is written to launch few. None reads a tensor's
values on the host, so all can run inside a CUDA graph.
"""

import math
from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from voxpool.config import Quantization
from voxpool.worker.ops.decoder import DecoderOps
from voxpool.worker.ops.operands import TokenBatch
from voxpool.worker.ops.products import Products
from voxpool.worker.ops.quantized import Matrix


@cache
def _scalar(value: float) -> Tensor:
    """Return a number as a tensor on the CPU, for the operations that take nothing else."""
    return torch.tensor(value)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Return each row of `x` divided by its root mean square, times `weight`, in the dtype of `weight`."""
    if not x.is_cpu:
        return F.rms_norm(x, weight.shape, weight.to(x.dtype), eps).to(weight.dtype)
    # On a CPU, PyTorch's own is a longer chain of operations, each of which finds the caches emptied by a product.
    width = len(weight)
    lengths = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    lengths.hypot_(_scalar(math.sqrt(eps * width)))
    return torch.addcdiv(_scalar(0.0), x, lengths, value=math.sqrt(width)).mul_(weight).to(weight.dtype)


def rotation_matrices(rope: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn RoPE's cosines and sines `[positions, dim]` into matrices `[positions, 2, 2, dim / 2]`.

    A matrix's first index is a half of the input, and its second a half of the output. If `rope` already is such
    matrices, it is returned as it is.
    """
    if rope.ndim == 4:
        return rope
    cos, sin = rope.to(dtype).chunk(2, -1)
    return torch.stack([cos, sin, -sin, cos], 1).view(len(rope), 2, 2, -1)


def rotate(x: Tensor, matrices: Tensor) -> Tensor:
    """Return a contiguous copy of `x` `[..., dim]` with RoPE applied. The matrices broadcast against its vectors."""
    low, high = x.unsqueeze(-2).chunk(2, -1)
    from_low, from_high = matrices.unbind(-3)
    out = x.new_empty(*x.shape[:-1], 2, x.size(-1) // 2)
    torch.mul(low, from_low, out=out)
    return out.addcmul_(high, from_high).flatten(-2)


def read_pages(cache: Tensor, pages: Tensor, length: int) -> Tensor:
    """Return the keys and values `[length, 2, heads, dim]` of the first `length` positions in these pages."""
    return cache[pages[: math.ceil(length / cache.size(1))]].flatten(0, 1)[:length]


def _token_rotations(batch: TokenBatch, rope: Tensor, dtype: torch.dtype) -> Tensor:
    """Return each token's RoPE matrices, in a shape that broadcasts over its heads."""
    return rotation_matrices(rope[batch.positions], dtype)[:, None]


def _token_places(batch: TokenBatch, page_size: int) -> Tensor:
    """Return each token's place in a cache whose pages are laid end to end."""
    pages = batch.page_table[batch.slots, batch.positions // page_size]
    return pages * page_size + batch.positions % page_size


def _context_vectors(batch: TokenBatch, page_size: int, kv_heads: int) -> Tensor:
    """Return the index of each vector in the cache that the loose tokens attend to: `[2, tokens, KV heads, context]`.

    Past a token's own position, that position is repeated. What lies there in the cache could be NaN, which a mask
    would let through.
    """
    device = batch.slots.device
    positions = torch.minimum(torch.arange(batch.context, device=device), batch.positions[: batch.num_loose, None])
    pages = batch.page_table[batch.slots[: batch.num_loose, None], positions // page_size]
    places = pages * page_size + positions % page_size
    vectors_of_a_place = torch.arange(2 * kv_heads, device=device).view(2, 1, kv_heads, 1)
    return torch.add(vectors_of_a_place, places[:, None], alpha=2 * kv_heads).contiguous()


def _context_mask(batch: TokenBatch, kv_heads: int, dtype: torch.dtype) -> Tensor:
    """Return what to add to the loose tokens' logits to hide later positions: `[tokens * KV heads, 1, 1, context]`."""
    positions = batch.positions[: batch.num_loose, None, None].expand(-1, kv_heads, 1)
    is_later = torch.arange(batch.context, device=positions.device) > positions
    return torch.zeros_like(is_later, dtype=dtype).masked_fill_(is_later, -math.inf).reshape(-1, 1, 1, batch.context)


class Ops(Products, DecoderOps):
    """The operations that a model is made of. Those of the linear layers and of the audio decoder are inherited.

    `quantize` names the type that the next product takes. A kernel may round its result to that, and these do not.
    """

    has_kernels = False  # Whether the operations are Triton kernels.
    # From this length on, a prefill's chunk is attended as a `TokenRun`, outside any graph. None means never.
    min_run: int | None = 2
    # Whether attention costs as much as `TokenBatch.context` allows, however short the sequences are.
    pads_context = True
    # This is true inside `compile`, where results mean nothing, so that work which repeats may be left out.
    is_dry_run = False

    def compile(self, dry_run: Callable[[], object]) -> None:
        """Build the kernels that `dry_run` would launch, without launching any. PyTorch's operations need none."""

    def prepare_rope(self, table: Tensor, dtype: torch.dtype) -> Tensor:
        """Return RoPE's table in the form that attention reads fastest. Attention also takes the table itself."""
        return table if self.has_kernels else rotation_matrices(table, dtype)

    def add_product(self, residual: Tensor, x: Matrix, weight: Matrix, scale: float) -> bool:
        """Add `scale * x @ weight.T` to `residual` in place if PyTorch can in one call, and return whether it did.

        It never does with Triton's kernels, or with weights that are quantised, packed or of another dtype.
        """
        if self.has_kernels or not isinstance(x, Tensor) or not isinstance(weight, Tensor):
            return False
        if weight.is_mkldnn or weight.dtype != residual.dtype:
            return False
        residual.addmm_(x, weight.T, alpha=scale)
        return True

    def add_norm(
        self,
        residual: Tensor,
        branch: Tensor | None,
        scale: float,
        weight: Tensor,
        eps: float,
        quantize: Quantization | None = None,
    ) -> tuple[Tensor, Matrix]:
        """Return `residual` plus `scale` times the sum of the parts in `branch`, and the RMS norm of that.

        `branch` is `[parts, rows, width]`. If it is None, `residual` itself is returned with its norm.
        """
        if branch is not None:
            residual = torch.add(residual, branch[0] if len(branch) == 1 else branch.sum(0), alpha=scale)
        return residual, rms_norm(residual, weight, eps)

    def local_attention(
        self, qkv: Tensor, rope: Tensor, heads: int, queries: range, quantize: Quantization | None = None
    ) -> Matrix:
        """Apply RoPE, and attend from the tokens in `queries` to all tokens of their own short sequence.

        `qkv` is `[sequences, tokens, heads + 2 * KV heads, dim]`, and the result `[sequences * queries, heads * dim]`.
        """
        sequences, tokens, all_heads, dim = qkv.shape
        kv_heads = (all_heads - heads) // 2
        by_head = qkv.transpose(1, 2)
        rotated = rotate(by_head[:, :-kv_heads], rotation_matrices(rope[:tokens], qkv.dtype))
        # The heads that share their keys become further queries of one head, which every attention kernel supports.
        q = rotated[:, :heads, queries.start : queries.stop].reshape(sequences, kv_heads, -1, dim)
        out = F.scaled_dot_product_attention(q, rotated[:, heads:], by_head[:, -kv_heads:])
        by_token = out.view(sequences, kv_heads, -1, len(queries), dim).permute(0, 3, 1, 2, 4)
        return by_token.reshape(-1, heads * dim)

    def paged_attention(
        self, qkv: Tensor, rope: Tensor | None, cache: Tensor, batch: TokenBatch, quantize: Quantization | None = None
    ) -> Matrix:
        """Apply RoPE, store the tokens' keys and values, then attend from each token to its sequence so far.

        `qkv` is `[tokens, heads + 2 * KV heads, dim]`, and a kernel may overwrite its queries. `cache` is
        `[pages, page size, 2, KV heads, dim]`, and the result `[tokens, heads * dim]`.
        """
        q = self._rotate_and_store(qkv, rope, cache, batch)
        parts = [self._attend_loose(q[: batch.num_loose], cache, batch)] if batch.num_loose else []
        for run in batch.runs:
            k, v = read_pages(cache, batch.page_table[run.slot], run.context).unbind(1)
            parts.append(self._attend_run(q[run.first : run.first + run.count], k, v))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _rotate_and_store(self, qkv: Tensor, rope: Tensor | None, cache: Tensor, batch: TokenBatch) -> Tensor:
        """Apply RoPE, write the keys and values to the cache, and return the queries."""
        _, page_size, _, kv_heads, _ = cache.shape
        qk = qkv[:, :-kv_heads]
        if rope is not None:
            qk = rotate(qk, batch.once(_token_rotations, rope, qkv.dtype))
        places = batch.once(_token_places, page_size)
        keys, values = cache.flatten(0, 1).unbind(1)
        keys[places] = qk[:, -kv_heads:]
        values[places] = qkv[:, -kv_heads:]
        return qk[:, :-kv_heads]

    def _attend_loose(self, q: Tensor, cache: Tensor, batch: TokenBatch) -> Tensor:
        """Attend from each loose token, which is one in no `TokenRun`, to a copy of its padded context."""
        _, page_size, _, kv_heads, dim = cache.shape
        vectors = batch.once(_context_vectors, page_size, kv_heads)
        k, v = cache.view(-1, dim).index_select(0, vectors.flatten()).view(2, -1, 1, batch.context, dim)
        # Each token's KV head becomes a sequence, whose queries are the heads that share it.
        queries = q.reshape(len(k), 1, -1, dim)
        out = F.scaled_dot_product_attention(queries, k, v, batch.once(_context_mask, kv_heads, q.dtype))
        return out.reshape(len(q), -1)

    def _attend_run(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attend causally from a sequence's last tokens `q` to all of it. Each is `[tokens, heads, dim]`."""
        count, heads, dim = q.shape
        length, kv_heads, _ = k.shape
        group = heads // kv_heads
        visible = torch.ones(count, length, dtype=torch.bool, device=q.device).tril_(length - count)
        queries = q.transpose(0, 1).reshape(1, kv_heads, group * count, dim)
        out = F.scaled_dot_product_attention(
            queries, k.transpose(0, 1)[None], v.transpose(0, 1)[None], visible.repeat(group, 1)
        )
        return out.view(kv_heads, group, count, dim).permute(2, 0, 1, 3).reshape(count, -1)

    def guided_step(
        self, x: Tensor, velocities: Tensor, guidance: Tensor, dt: float, earlier: Tensor | None, earlier_dt: float
    ) -> tuple[Tensor, Tensor]:
        """Return `x` minus `dt` times the guided velocity, in float32 and in the model's dtype.

        `x` is float32 `[rows, size]`, and `velocities` `[rows, 2, size]` are those with and without the text. A
        guidance of 1 gives the first, and of 0 its projection onto the second. `earlier`, if given, is the guided
        velocity of the step before: `earlier_dt` times it is subtracted too, and it is overwritten with this step's.
        """
        both = velocities.float()
        conditional, unconditional = both.unbind(1)
        overlap, square = (both * unconditional[:, None]).sum(2, keepdim=True).unbind(1)
        velocity = torch.lerp(unconditional * (overlap / (square + 1e-8)), conditional, guidance[:, None])
        x = torch.sub(x, velocity, alpha=dt)
        if earlier is not None:
            x.sub_(earlier, alpha=earlier_dt)
            earlier.copy_(velocity)
        return x, x.to(velocities.dtype)
