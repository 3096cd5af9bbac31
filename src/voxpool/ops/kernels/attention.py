"""Attention. `qkv` holds each token's query heads, then its key heads, then its value heads."""

import triton
import triton.language as tl

from voxpool.ops.kernels.overlap import wait_for_inputs


@triton.jit
def _load_rotated(
    heads: tl.tensor, live: tl.tensor, rope: tl.tensor, positions: tl.tensor, DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The two halves of the heads that start at `heads` `[n, 1]`, after RoPE if there is a table."""
    dims = tl.arange(0, DIM // 2)[None, :]
    low, high = tl.load(heads + dims, live, 0.0), tl.load(heads + DIM // 2 + dims, live, 0.0)
    if rope is not None:
        angles = rope + positions * DIM + dims
        cos, sin = tl.load(angles, live, 0.0).to(tl.float32), tl.load(angles + DIM // 2, live, 0.0).to(tl.float32)
        low, high = (low * cos - high * sin).to(low.dtype), (high * cos + low * sin).to(low.dtype)
    return low, high


@triton.jit(do_not_specialize=["length", "first_query", "num_queries"])
def local_attention(
    qkv: tl.tensor,
    rope: tl.tensor,
    out: tl.tensor,
    length: tl.tensor,
    first_query: tl.tensor,
    num_queries: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_KV: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """RoPE and attention within short sequences. Grid: sequences, KV heads, blocks of (query, head in group)."""
    wait_for_inputs(OVERLAP)
    sequence, kv_head = tl.program_id(0), tl.program_id(1)
    token_size: tl.constexpr = (GROUP + 2) * KV_HEADS * DIM
    tokens = qkv + sequence * length * token_size
    pairs = tl.program_id(2) * BLOCK_Q + tl.arange(0, BLOCK_Q)[:, None]
    queries, heads = pairs // GROUP, kv_head * GROUP + pairs % GROUP
    positions, live = first_query + queries, queries < num_queries
    q_low, q_high = _load_rotated(tokens + positions * token_size + heads * DIM, live, rope, positions, DIM)

    keys, dims = tl.arange(0, BLOCK_KV), tl.arange(0, DIM)[None, :]
    key_heads = tokens + keys[:, None] * token_size + (GROUP * KV_HEADS + kv_head) * DIM
    k_low, k_high = _load_rotated(key_heads, keys[:, None] < length, rope, keys[:, None], DIM)
    v = tl.load(key_heads + KV_HEADS * DIM + dims, keys[:, None] < length, 0.0)

    scores = tl.dot(q_high, tl.trans(k_high), tl.dot(q_low, tl.trans(k_low))) * DIM**-0.5
    scores = tl.where(keys[None, :] < length, scores, -float("inf"))
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    weights *= 1 / tl.sum(weights, 1)[:, None]
    at = ((sequence * num_queries + queries) * KV_HEADS * GROUP + heads) * DIM + dims
    tl.store(out + at, tl.dot(weights.to(v.dtype), v), live)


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
    """Rotate one token's queries in place, and write its rotated keys and its values to the cache."""
    token = tl.program_id(0)
    position = tl.load(positions + token)  # the host's uploads were complete before the first kernel began
    page = tl.load(page_table + tl.load(slots + token) * table_width + position // PAGE)
    wait_for_inputs(OVERLAP)
    heads, dims = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, DIM // 2)[None, :]
    sources = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * DIM
    targets = cache + ((page * PAGE + position % PAGE) * 2 * KV_HEADS + heads - HEADS) * DIM
    is_query, is_value = heads < HEADS, (heads >= HEADS + KV_HEADS) & (heads < HEADS + 2 * KV_HEADS)
    is_key = (heads >= HEADS) & (heads < HEADS + KV_HEADS)
    whole = tl.arange(0, DIM)[None, :]
    values = tl.load(sources + whole, is_value)
    low, high = _load_rotated(sources, is_query | is_key, rope, position + 0 * heads, DIM)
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
    out: tl.tensor,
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
    """One token's heads attend to its sequence so far, so prefill and decode mix freely. Grid: tokens, KV heads."""
    token, kv_head = tl.program_id(0), tl.program_id(1)
    length = tl.load(positions + token).to(tl.int32) + 1
    pages = page_table + tl.load(slots + token) * table_width
    wait_for_inputs(OVERLAP)
    heads, dims = tl.arange(0, BLOCK_GROUP)[:, None], tl.arange(0, DIM)[None, :]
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
        k, v = tl.load(at, live[:, None], 0.0), tl.load(at + KV_HEADS * DIM, live[:, None], 0.0)
        scores = tl.where(live[None, :], tl.dot(queries, tl.trans(k)) * DIM**-0.5, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        mass = mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(v.dtype), v, total * decay[:, None])
        top = new_top
    tl.store(out + token * KV_HEADS * GROUP * DIM + head_at, total / mass[:, None], heads < GROUP)
