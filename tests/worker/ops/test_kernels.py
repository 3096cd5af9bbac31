"""Each Triton kernel against its reference in float32: on a GPU if there is one, and otherwise in the interpreter."""

import dataclasses
import sys
import types

import pytest
import torch

from tests.support.engine import relative_error
from voxpool.worker.ops.operands import ResidualUnit, Tails, TokenBatch, TokenRun
from voxpool.worker.ops.products import LowRank
from voxpool.worker.ops.quantized import Quantized, quantize_rows, quantize_weight
from voxpool.worker.ops.reference import Ops
from voxpool.worker.ops.tiles import Tile

triton_ops = pytest.importorskip("voxpool.worker.ops.triton_ops", reason="needs Triton")

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TOLERANCE = {torch.float16: 1.5e-3, torch.bfloat16: 8e-3}  # a few roundings of 2**-11 and 2**-8
reference = Ops()
needs_fp8 = pytest.mark.skipif(
    DEVICE.type == "cpu" or torch.cuda.get_device_capability() < (8, 9), reason="needs an Ada or Hopper GPU"
)


@pytest.fixture(params=[torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=str)
def dtype(request):
    return request.param


@pytest.fixture
def ops():
    torch.manual_seed(0)
    return triton_ops.TritonOps(DEVICE)


def draw(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype)


def ints(values):
    return torch.tensor(values, device=DEVICE)


def rope_table(length, dim):
    angles = draw(length, dim // 2)
    return torch.cat([angles.cos(), angles.sin()], 1).to(torch.bfloat16 if DEVICE.type == "cuda" else torch.float32)


def exact(matrix):
    return matrix.dense(torch.float32) if isinstance(matrix, Quantized) else matrix.float()


def in_groups(x, group):
    """Round `x` to int8 as a kernel does that sees only `group` columns at a time."""
    parts = [quantize_rows(part, "int8") for part in x.split(group, 1)]
    scales = torch.stack([part.scales for part in parts])
    return Quantized(torch.cat([part.values for part in parts], 1), scales, x.dtype)


def check_products(ops, x, weight):
    product = exact(x) @ exact(weight).T
    assert relative_error(ops.linear(x, weight), product) < TOLERANCE[x.dtype]
    assert relative_error(ops.branch(x, weight).float().sum(0), product) < TOLERANCE[x.dtype]
    assert relative_error(ops.gated(x, weight), reference.swiglu(product)) < TOLERANCE[x.dtype]


@pytest.mark.parametrize(("rows", "columns", "depth"), [(1, 64, 2048), (22, 96, 1024), (70, 160, 200)])
def test_products(ops, dtype, rows, columns, depth):
    check_products(ops, draw(rows, depth, dtype=dtype), draw(columns, depth, dtype=dtype, scale=depth**-0.5))


@pytest.mark.parametrize(
    ("rows", "columns", "depth", "group"),
    [(1, 64, 2048, 1024), (22, 96, 1024, 256), (70, 160, 704, 704), (300, 384, 256, 128), (5, 64, 96, 96)],
)
def test_int8_products(ops, dtype, rows, columns, depth, group):
    x = draw(rows, depth, dtype=dtype) * draw(rows, depth // group, dtype=dtype).exp().repeat_interleave(group, 1)
    weight = draw(columns, depth, scale=0.3 * depth**-0.5) * draw(columns, 1)
    x = quantize_rows(x, "int8") if group == depth else in_groups(x, group)
    check_products(ops, x, quantize_weight(weight, "int8", dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize(("columns", "depth"), [(2560, 1024), (8192, 1024), (1024, 4096), (2048, 6144), (12288, 2048)])
def test_the_releases_products_with_every_tile(ops, columns, depth, quantization):
    weight = draw(columns, depth, dtype=torch.bfloat16, scale=depth**-0.5)
    weight = quantize_weight(weight, quantization, torch.bfloat16) if quantization else weight
    for rows in (5, 22, 44, 88, 176, 352, 704, 880, 4224):
        x = draw(rows, depth, dtype=torch.bfloat16)
        check_products(ops, quantize_rows(x, quantization) if quantization else x, weight)


def check_int8(actual, expected):
    """Every row errs by no more than PyTorch's rounding of the exact result does, and the rounding to 16 bits."""
    assert actual.format == "int8"
    rounded = exact(quantize_rows(expected.float(), "int8"))
    for row, rounded_row, expected_row in zip(exact(actual), rounded, expected, strict=True):
        assert relative_error(row, expected_row) < relative_error(rounded_row, expected_row) + TOLERANCE[actual.dtype]


@pytest.mark.parametrize("width", [192, 2048])
def test_row_kernels_write_int8_despite_outliers(ops, dtype, width):
    x = draw(5, width, dtype=dtype)
    x[:, 3] *= 400
    gains = draw(width, dtype=dtype)
    for actual, expected in [
        (ops.quantize_rows(x, "int8"), x),
        (ops.swiglu(x.repeat(1, 2) / 8, "int8"), reference.swiglu(x.repeat(1, 2).float() / 8)),
        (ops.add_norm(x, None, 1.0, gains, 1e-5, "int8")[1], reference.add_norm(x, None, 1.0, gains.float(), 1e-5)[1]),
    ]:
        check_int8(actual, expected)


def test_a_row_of_zeros_stays_zero_in_int8(ops, dtype):
    assert not exact(ops.quantize_rows(draw(2, 128, dtype=dtype, scale=0), "int8")).any()


@pytest.mark.parametrize(
    ("length", "heads", "dim", "queries"), [(11, 16, 128, range(11)), (9, 16, 64, range(5, 9)), (5, 2, 64, range(1))]
)
def test_local_attention_to_int8(ops, dtype, length, heads, dim, queries):
    qkv = draw(3, length, heads + 4, dim, dtype=dtype)
    qkv[0, :, -1] *= 1000  # These are the values of one KV head of one sequence.
    rope = rope_table(32, dim)
    expected = reference.local_attention(qkv.float(), rope, heads, queries)
    check_int8(ops.local_attention(qkv, rope, heads, queries, "int8"), expected)


@pytest.mark.gpu
@needs_fp8
@pytest.mark.parametrize("rows", [5, 22, 176, 700, 4224])
def test_fp8(ops, rows):
    x, matrix = draw(rows, 1024, dtype=torch.bfloat16), draw(8192, 1024, scale=1 / 32)
    weight = quantize_weight(matrix, "fp8", torch.bfloat16, gated=True)
    x[:, 3] *= 400
    quantized = ops.quantize_rows(x, "fp8")
    assert relative_error(quantized.dense(), x) < 0.04  # one rounding of 2**-4
    assert relative_error(quantized.scales, quantize_rows(x, "fp8").scales) < 1e-6
    product = exact(quantized) @ exact(weight).T
    assert relative_error(ops.linear(x, weight), product) < TOLERANCE[torch.bfloat16]
    assert relative_error(ops.branch(quantized, weight).float().sum(0), product) < TOLERANCE[torch.bfloat16]
    assert relative_error(ops.gated(quantized, weight, quantize="fp8").dense(), reference.swiglu(product)) < 0.04
    assert relative_error(ops.gated(quantized, weight), reference.swiglu(product)) < TOLERANCE[torch.bfloat16]
    gains = draw(1024, dtype=torch.bfloat16)
    normed = ops.add_norm(x, None, 1.0, gains, 1e-5, quantize="fp8")[1]
    assert relative_error(normed.dense(), reference.add_norm(x, None, 1.0, gains, 1e-5)[1]) < 0.04


@pytest.mark.gpu
@needs_fp8
@pytest.mark.parametrize("rows", [22, 176, 4224])
def test_fp8_holds_the_largest_output_that_swiglu_can_give_and_rows_of_zeros(ops, rows):
    matrix = torch.nn.functional.normalize(draw(4096, 1024)).repeat(2, 1)
    weight = quantize_weight(matrix, "fp8", torch.bfloat16, gated=True)
    x = 8 * matrix[:rows].bfloat16()  # each row is parallel to both weights of one neuron
    x[1] = 0
    x = ops.quantize_rows(x, "fp8")
    expected = reference.gated(exact(x), exact(weight))
    assert relative_error(ops.gated(x, weight, quantize="fp8").dense(), expected) < 0.04


@pytest.mark.gpu
@needs_fp8
@pytest.mark.parametrize(
    ("length", "heads", "queries"), [(11, 16, range(11)), (11, 16, range(7, 11)), (5, 2, range(1))]
)
def test_local_attention_to_fp8(ops, length, heads, queries):
    qkv, rope = draw(3, length, heads + 4, 128, dtype=torch.bfloat16), rope_table(32, 128)
    qkv[0, :, -1] *= 1000  # the values of one KV head of one sequence
    actual = ops.local_attention(qkv, rope, heads, queries, quantize="fp8").dense()
    expected = reference.local_attention(qkv.float(), rope, heads, queries)
    assert max(map(relative_error, actual, expected)) < 0.04


@pytest.mark.parametrize("parts", [0, 1, 4])
def test_add_norm(ops, dtype, parts):
    residual, gains = draw(5, 192, scale=3000), draw(192, dtype=dtype)
    branch = draw(parts, 5, 192, scale=70000) if parts else None
    actual, expected = (
        o.add_norm(residual, branch, 0.3, g, 1e-5) for o, g in ((ops, gains), (reference, gains.float()))
    )
    assert relative_error(actual[0], expected[0]) < 1e-6
    assert relative_error(actual[1], expected[1]) < TOLERANCE[dtype]


def test_swiglu(ops, dtype):
    x = draw(3, 2 * 704, dtype=dtype)
    assert relative_error(ops.swiglu(x), reference.swiglu(x.float())) < TOLERANCE[dtype]


@pytest.mark.parametrize("second_order", [False, True])
def test_guided_step(ops, dtype, second_order):
    arguments = draw(3, 48), draw(3, 2, 48, dtype=dtype), draw(3) + 2, 0.1
    earlier = draw(3, 48).repeat(2, 1, 1) if second_order else (None, None)
    moved, rounded = ops.guided_step(*arguments, earlier[0], -0.04)
    expected, _ = reference.guided_step(*arguments, earlier[1], -0.04)
    assert not second_order or relative_error(*earlier) < 1e-5
    assert relative_error(moved, expected) < 1e-5
    assert torch.equal(rounded, moved.to(dtype))


def draw_low_rank(part_sizes, depth, rank, dtype):
    down = draw(3, rank * len(part_sizes), depth, dtype=dtype, scale=depth**-0.5)
    return LowRank(down, draw(3, sum(part_sizes), rank, dtype=dtype, scale=rank**-0.5), part_sizes)


def pick_adapters(groups):
    """The first and the last group have none, and no group has the middle slot."""
    return ints([-1, *[(2, 0, 2, -1, 0)[group % 5] for group in range(groups - 2)], -1])


def with_adapters(out, x, low_rank, adapters):
    expected = out.float()
    in_float32 = LowRank(low_rank.down.float(), low_rank.up.float(), low_rank.part_sizes)
    reference.add_low_rank(expected, x.float(), in_float32, adapters)
    return expected


@pytest.mark.parametrize(
    ("groups", "group_size", "part_sizes", "rank"),
    [
        (70, 1, (128, 64, 64), 32),
        (35, 1, (96,), 16),
        (4, 1, (64,), 256),
        (4, 22, (96,), 32),
        (4, 8, (256, 256), 64),
    ],
)
def test_low_rank(ops, dtype, groups, group_size, part_sizes, rank):
    adapters = pick_adapters(groups)
    low_rank = draw_low_rank(part_sizes, 576, rank, dtype)
    x = draw(groups * group_size, 576, dtype=dtype)
    out = draw(len(x), sum(part_sizes), dtype=dtype)
    before = out.clone()
    ops.add_low_rank(out, x, low_rank, adapters)
    assert relative_error(out, with_adapters(before, x, low_rank, adapters)) < TOLERANCE[dtype]
    has_none = adapters.repeat_interleave(group_size) < 0
    assert torch.equal(out[has_none], before[has_none])


def check_adapted_products(ops, dtype, groups, group_size, part_sizes, depth, quantization):
    """On a card that overlaps kernels, the adapter's first kernel runs beside the product."""
    adapters = pick_adapters(groups)
    low_rank = draw_low_rank(part_sizes, depth, 32, dtype)
    x = draw(groups * group_size, depth, dtype=dtype)
    weight = draw(sum(part_sizes), depth, dtype=dtype, scale=depth**-0.5)
    weight = quantize_weight(weight, quantization, dtype) if quantization else weight
    expected = with_adapters(ops.linear(x, weight), x, low_rank, adapters)
    assert relative_error(ops.adapted(x, weight, low_rank, adapters), expected) < TOLERANCE[dtype]
    if len(part_sizes) == 1:
        parts = ops.adapted_branch(x, weight, low_rank, adapters)
        assert relative_error(parts.float().sum(0), expected) < TOLERANCE[dtype]


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("part_sizes", [(128, 32, 32), (192,)])
def test_adapted_products(ops, dtype, part_sizes, quantization):
    check_adapted_products(ops, dtype, 4, 22, part_sizes, 320, quantization)


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize(("part_sizes", "depth"), [((2048, 256, 256), 1024), ((1024,), 2048)])
def test_the_releases_adapted_products(ops, part_sizes, depth, quantization):
    for groups, group_size in ((32, 1), (64, 1), (2048, 1), (8, 22), (32, 22), (192, 22)):
        check_adapted_products(ops, torch.bfloat16, groups, group_size, part_sizes, depth, quantization)


@pytest.mark.parametrize(("group_size", "width", "depth", "rank"), [(22, 288, 200, 32), (14, 128, 256, 16)])
def test_a_product_with_idle_multiprocessors_runs_its_adapters_on_them(
    ops, dtype, monkeypatch, group_size, width, depth, rank
):
    monkeypatch.setattr(ops, "card", ops.card._replace(processors=16))
    monkeypatch.setattr(ops, "_tile", lambda *_, **__: Tile(64, 128, 64, 4, 3))
    adapters = pick_adapters(5)
    low_rank = draw_low_rank((width,), depth, rank, dtype)
    x = draw(5 * group_size, depth, dtype=dtype)
    weight = draw(width, depth, dtype=dtype, scale=depth**-0.5)
    product, added = ops.adapted_branch(x, weight, low_rank, adapters)
    assert relative_error(product, x.float() @ weight.float().T) < TOLERANCE[dtype]
    assert relative_error(added, with_adapters(torch.zeros_like(added), x, low_rank, adapters)) < TOLERANCE[dtype]
    assert not added[adapters.repeat_interleave(group_size) < 0].any()


@pytest.mark.parametrize(
    ("length", "heads", "dim", "queries"), [(11, 16, 128, range(11)), (9, 16, 64, range(5, 9)), (5, 2, 64, range(1))]
)
def test_local_attention(ops, dtype, length, heads, dim, queries):
    qkv, rope = draw(3, length, heads + 4, dim, dtype=dtype), rope_table(32, dim)
    expected = reference.local_attention(qkv.float(), rope, heads, queries)
    assert relative_error(ops.local_attention(qkv, rope, heads, queries), expected) < TOLERANCE[dtype]


def check_paged_attention(ops, dtype, rope, runs, quantize=None):
    """A long and a new sequence decode beside a prefill chunk, in scattered pages that are otherwise NaN."""
    table = torch.randperm(40, device=DEVICE).view(4, 10)
    cache = torch.full((40, 16, 2, 2, 64), torch.nan, device=DEVICE, dtype=dtype)
    for slot, length in ((1, 150), (3, 14)):
        earlier = torch.arange(length, device=DEVICE)
        cache[table[slot, earlier // 16], earlier % 16] = draw(length, 2, 2, 64, dtype=dtype)
    batch = TokenBatch(ints([1, 2, 3, 3, 3, 3]), ints([150, 0, 14, 15, 16, 17]), table, 151)
    qkv, expected_cache = draw(6, 16 + 4, 64, dtype=dtype), cache.float()
    expected = reference.paged_attention(qkv.float(), rope, expected_cache, batch)
    actual = ops.paged_attention(qkv, rope, cache, dataclasses.replace(batch, runs=runs), quantize)
    if quantize:
        check_int8(actual, expected)
    else:
        assert relative_error(actual, expected) < TOLERANCE[dtype]
    assert torch.equal(cache.isnan(), expected_cache.isnan())
    assert relative_error(cache.nan_to_num(), expected_cache.nan_to_num()) < TOLERANCE[dtype]


@pytest.mark.parametrize("with_rope", [True, False])
def test_paged_attention(ops, dtype, with_rope):
    check_paged_attention(ops, dtype, rope_table(160, 64) if with_rope else None, ())


def test_paged_attention_to_int8(ops, dtype):
    check_paged_attention(ops, dtype, rope_table(160, 64), (), "int8")


def test_flash_attn_serves_runs(dtype, monkeypatch):
    def flash_attn_func(q, k, v, causal):
        """Its documented contract: `[batch, tokens, heads, dim]`, and a causal mask aligned to the last key."""
        mask = torch.ones(q.size(1), k.size(1), dtype=torch.bool, device=DEVICE).tril(k.size(1) - q.size(1))
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*heads_first, mask if causal else None, enable_gqa=True).transpose(1, 2)

    try:
        import flash_attn  # noqa: F401
    except ImportError:
        monkeypatch.setitem(sys.modules, "flash_attn", types.SimpleNamespace(flash_attn_func=flash_attn_func))
    check_paged_attention(triton_ops.FlashOps(DEVICE), dtype, rope_table(160, 64), (TokenRun(2, 4, 3, 18),))


def check_streaming(run, ops, steps, width, history):
    """Both the output and the tails left behind, for two streams in distinct states."""
    x, store = draw(2, steps, width, dtype=torch.float16), draw(5, history, width, dtype=torch.float16)
    read, write, expected_store = ints([3, 0]), ints([2, 4]), store.float()
    expected = run(reference, x.float(), Tails(expected_store, read, write))
    assert relative_error(run(ops, x, Tails(store, read, write)), expected) < TOLERANCE[torch.float16]
    assert relative_error(store, expected_store) < TOLERANCE[torch.float16]


@pytest.mark.parametrize(("steps", "width", "dilation"), [(32, 192, 9), (200, 96, 3), (300, 32, 9), (70, 128, 1)])
def test_residual_unit(ops, steps, width, dilation):
    pointwise = draw(width, width, dtype=torch.float16, scale=width**-0.5)
    unit = ResidualUnit(
        dilation, draw(width) + 3, draw(7, width, scale=0.3), draw(width), draw(width) + 3, pointwise, draw(width)
    )

    def run(ops, x, tails):
        return ops.residual_unit(x, dataclasses.replace(unit, pointwise=pointwise.to(x.dtype)), tails)

    check_streaming(run, ops, steps, width, 6 * dilation)


@pytest.mark.parametrize(("steps", "width"), [(4, 16), (75, 96)])
def test_the_decoders_other_layers(ops, steps, width):
    taps, bias, alpha, scale = draw(7, width, scale=0.03), draw(width, scale=0.1), draw(width) + 3, draw(width)
    check_streaming(lambda ops, x, tails: ops.depthwise(x, taps, bias, tails), ops, steps, width, 6)
    check_streaming(lambda ops, x, tails: ops.snake_pairs(x, scale, bias, alpha, tails), ops, steps, width, 1)
    check_streaming(lambda ops, x, tails: ops.waveform(x, alpha, taps, bias[:1], tails), ops, steps, width, 6)
