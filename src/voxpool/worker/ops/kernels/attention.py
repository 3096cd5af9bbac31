"""Attention kernels. `qkv` holds each token's query heads, then its key heads, then its value heads."""

import triton
import triton.language as tl

from voxpool.worker.ops.kernels.overlap import wait_for_inputs
from voxpool.worker.ops.kernels.rounding import int8_scale, load_hadamard, rotate_blocks, round_to_int8


@triton.jit
def _load_halves(starts: tl.tensor, live: tl.tensor, DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Load both halves of the heads, or of the RoPE table's rows, that begin at `starts` `[n, 1]`."""
    dims = tl.arange(0, DIM // 2)[None, :]
    return tl.load(starts + dims, live, 0.0), tl.load(starts + DIM // 2 + dims, live, 0.0)


@triton.jit
def _rotate(low: tl.tensor, high: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Apply RoPE to heads that are given as their two halves."""
    cos = cos.to(tl.float32)
    sin = sin.to(tl.float32)
    return (low * cos - high * sin).to(low.dtype), (high * cos + low * sin).to(low.dtype)


@triton.jit
def _pinned(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    """Return `x` unchanged, but make Triton compute it in the threads that loaded its inputs.

    Otherwise Triton moves each input through shared memory to the tensor cores' layout, and computes `x` there.
    """
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, 2) if FAST else x


@triton.jit
def _repeat(x: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    """Stack `TIMES` copies of the rows of `x`."""
    rows: tl.constexpr = x.shape[0]
    width: tl.constexpr = x.shape[1]
    return x.reshape(1, rows, width).broadcast_to(TIMES, rows, width).reshape(TIMES * rows, width)


@triton.jit(do_not_specialize=["length", "first_query", "num_queries"])
def local_attention(
    qkv: tl.tensor,
    rope: tl.tensor,
    hadamard: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    length: tl.tensor,
    first_query: tl.tensor,
    num_queries: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    FAST: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Apply RoPE and attend within short sequences. Grid: blocks of heads that share their keys, sequences.

    With `hadamard`, the result is in int8, with a scale for each token in each block of heads. With only `out_scales`,
    it is in fp8.
    """
    TO_FP8: tl.constexpr = out_scales is not None and hadamard is None
    first_head = tl.program_id(0) * BLOCK_HEADS
    sequence = tl.program_id(1)
    keys = tl.arange(0, BLOCK_TOKENS)[:, None]
    dims = tl.arange(0, DIM)[None, :]
    live = keys < length
    cos, sin = _load_halves(rope + keys * DIM, live, DIM)
    if hadamard is not None:
        rotation = load_hadamard(hadamard)
    wait_for_inputs(OVERLAP)

    # All loads come before any use, so that their latencies overlap.
    token_size: tl.constexpr = (GROUP + 2) * KV_HEADS * DIM
    tokens = qkv + sequence * length * token_size
    pairs = tl.arange(0, BLOCK_HEADS * BLOCK_TOKENS)[:, None]
    heads = first_head + pairs // BLOCK_TOKENS
    positions = pairs % BLOCK_TOKENS
    asked = (positions >= first_query) & (positions < first_query + num_queries)
    q_low, q_high = _load_halves(tokens + positions * token_size + heads * DIM, asked, DIM)
    key_heads = tokens + keys * token_size + (GROUP * KV_HEADS + first_head // GROUP) * DIM
    k_low, k_high = _load_halves(key_heads, live, DIM)
    if TO_FP8:
        columns = tl.arange(0, BLOCK_VALUES)[None, :]
        every_value = tokens + keys * token_size + (GROUP + 1) * KV_HEADS * DIM + columns
        all_values = tl.load(every_value, live & (columns < KV_HEADS * DIM), 0.0)
    v = tl.load(key_heads + KV_HEADS * DIM + dims, live, 0.0)

    k_low, k_high = _rotate(k_low, k_high, cos, sin)
    q_low, q_high = _rotate(q_low, q_high, _repeat(cos, BLOCK_HEADS), _repeat(sin, BLOCK_HEADS))
    scores = tl.dot(_pinned(q_low, FAST), _pinned(k_low, FAST).T)
    scores = tl.dot(_pinned(q_high, FAST), _pinned(k_high, FAST).T, scores) * DIM**-0.5
    scores = tl.where(live.T, scores, -float("inf"))
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    weights *= 1 / tl.sum(weights, 1)[:, None]
    if hadamard is not None:  # Rotating the values rotates their averages, and there are fewer values than averages.
        v = rotate_blocks(v, rotation).to(v.dtype)
    attended = tl.dot(weights.to(v.dtype), v)
    if hadamard is not None:
        largest = tl.max(tl.abs(attended), 1).reshape(BLOCK_HEADS, BLOCK_TOKENS)
        scales = int8_scale(tl.max(largest, 0))[:, None]
        first_scale = (tl.program_id(0) * tl.num_programs(1) + sequence) * num_queries - first_query
        tl.store(out_scales + first_scale + keys, scales, (keys >= first_query) & (keys < first_query + num_queries))
        attended = round_to_int8(attended, _repeat(scales, BLOCK_HEADS))
    if TO_FP8:  # Each output is an average of values, so the sequence's largest value bounds them all.
        scale = tl.maximum(tl.max(tl.abs(all_values)).to(tl.float32), 1e-30) / 448.0
        tl.store(out_scales + sequence * num_queries + keys, scale, (keys < num_queries) & (first_head == 0))
        attended *= 1 / scale
    row = sequence * num_queries + positions - first_query
    tl.store(out + (row * KV_HEADS * GROUP + heads) * DIM + dims, attended, asked)


@triton.jit
def rotate_and_store(
    qkv: tl.tensor,
    rope: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    page_table: tl.tensor,
    table_width: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Apply RoPE to a token's queries in place, and write its keys and values to the cache. Grid: tokens."""
    token = tl.program_id(0)
    position = tl.load(positions + token)  # The host's uploads were complete before the first kernel began.
    page = tl.load(page_table + tl.load(slots + token) * table_width + position // PAGE)
    wait_for_inputs(OVERLAP)
    heads = tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, DIM // 2)[None, :]
    sources = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * DIM
    targets = cache + ((page * PAGE + position % PAGE) * 2 * KV_HEADS + heads - HEADS) * DIM
    is_query = heads < HEADS
    is_value = (heads >= HEADS + KV_HEADS) & (heads < HEADS + 2 * KV_HEADS)
    is_key = (heads >= HEADS) & (heads < HEADS + KV_HEADS)
    whole = tl.arange(0, DIM)[None, :]
    values = tl.load(sources + whole, is_value)
    low, high = _load_halves(sources, is_query | is_key, DIM)
    if rope is not None:
        cos, sin = _load_halves(rope + (position + 0 * heads) * DIM, is_query | is_key, DIM)
        low, high = _rotate(low, high, cos, sin)
    tl.store(targets + whole, values, is_value)
    tl.store(targets + dims, low, is_key)
    tl.store(targets + DIM // 2 + dims, high, is_key)
    if rope is not None:
        tl.store(sources + dims, low, is_query)
        tl.store(sources + DIM // 2 + dims, high, is_query)


@triton.jit
def paged_attention(
    q: tl.tensor,
    cache: tl.tensor,
    hadamard: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    page_table: tl.tensor,
    table_width: tl.tensor,
    q_stride: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_KV: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Attend from one token to its sequence so far, so that prefill and decode mix freely. Grid: tokens, KV heads.

    With `hadamard`, the result is in int8, with a scale for each token and KV head.
    """
    token = tl.program_id(0)
    kv_head = tl.program_id(1)
    length = tl.load(positions + token).to(tl.int32) + 1
    pages = page_table + tl.load(slots + token) * table_width
    if hadamard is not None:
        rotation = load_hadamard(hadamard)
    wait_for_inputs(OVERLAP)
    heads = tl.arange(0, BLOCK_GROUP)[:, None]
    dims = tl.arange(0, DIM)[None, :]
    head_at = (kv_head * GROUP + heads) * DIM + dims
    queries = tl.load(q + token * q_stride + head_at, heads < GROUP, 0.0)

    top = tl.full((BLOCK_GROUP,), -float("inf"), tl.float32)
    mass = tl.zeros((BLOCK_GROUP,), tl.float32)
    total = tl.zeros((BLOCK_GROUP, DIM), tl.float32)
    for first in range(0, length, BLOCK_KV):
        keys = first + tl.arange(0, BLOCK_KV)
        live = keys < length
        places = tl.load(pages + keys // PAGE, live, 0) * PAGE + keys % PAGE
        at = cache + (places[:, None] * 2 * KV_HEADS + kv_head) * DIM + dims
        k = tl.load(at, live[:, None], 0.0)
        v = tl.load(at + KV_HEADS * DIM, live[:, None], 0.0)
        scores = tl.where(live[None, :], tl.dot(queries, tl.trans(k)) * DIM**-0.5, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp(scores - new_top[:, None])
        decay = tl.exp(top - new_top)
        mass = mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(v.dtype), v, total * decay[:, None])
        top = new_top
    attended = total / mass[:, None]
    if hadamard is not None:
        rotated = rotate_blocks(tl.where(heads < GROUP, attended, 0.0), rotation)
        scale = int8_scale(tl.max(tl.abs(rotated)))
        tl.store(out_scales + kv_head * tl.num_programs(0) + token, scale)
        attended = round_to_int8(rotated, scale)
    tl.store(out + token * KV_HEADS * GROUP * DIM + head_at, attended, heads < GROUP)
