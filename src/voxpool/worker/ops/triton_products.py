"""The linear layers' operations as Triton kernels."""

import math

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from voxpool.config import Quantization
from voxpool.worker.ops.kernels import matmul, rowwise
from voxpool.worker.ops.launcher import Launcher, unpack
from voxpool.worker.ops.products import residual_dtype
from voxpool.worker.ops.quantized import Matrix, Quantized, format_of
from voxpool.worker.ops.tiles import Product, ProductKind, Tile, choose_row_block, choose_tile, count_blocks

_describe = TensorDescriptor.from_tensor  # It pairs a tensor with a block shape, for Hopper's copy engine.


def _group_of(x: Matrix) -> int:
    """Return how many of an input's columns share a scale, or 0 where a whole row does."""
    if isinstance(x, Quantized) and x.groups > 1:
        return x.shape[1] // x.groups
    return 0


class TritonProducts(Launcher):
    """Launches a kernel for each operation of `Products`, unless `choose_tile` leaves a product to PyTorch."""

    def linear(self, x: Matrix, weight: Matrix) -> Tensor:
        """Return `x @ weight.T`."""
        x = self._rounded_for(x, weight)
        tile = self._tile(x, weight, "linear")
        if tile is None:
            return super().linear(x, weight)
        out = unpack(x)[0].new_empty(x.shape[0], weight.shape[0], dtype=weight.dtype)
        self._multiply(x, weight, out, tile)
        return out

    def branch(self, x: Matrix, weight: Matrix) -> Tensor:
        """Return a product for the residual stream, with one part for each split of its depth."""
        x = self._rounded_for(x, weight)
        tile = self._tile(x, weight, "branch")
        if tile is None:
            return super().branch(x, weight)
        parts = self._new_parts(x, weight, tile)
        self._multiply(x, weight, parts, tile)
        return parts

    def gated(self, x: Matrix, weight: Matrix, quantize: Quantization | None = None) -> Matrix:
        """Return SwiGLU of the product with `weight`, from the product's own epilogue if it has a kernel.

        An int8 result is left for the next product to round. A block sees too few columns to choose a row's scale,
        and a scale for each block costs more than that extra pass.
        """
        x = self._rounded_for(x, weight)
        tile = self._tile(x, weight, "gated")
        if tile is None:
            return self.swiglu(super().linear(x, weight), quantize)
        out = self._new_rows(x.shape[0], weight.shape[0] // 2, x, quantize if quantize == "fp8" else None)
        self._multiply(x, weight, out, tile, gated=True)
        return out

    def swiglu(self, x: Tensor, quantize: Quantization | None = None) -> Matrix:
        """Return SiLU of the first half of each row, times its second half."""
        out = self._new_rows(len(x), x.size(1) // 2, x, quantize)
        self._activate(x, out, gated=True)
        return out

    def quantize_rows(self, x: Tensor, quantization: Quantization) -> Matrix:
        """Round activations to 8 bits. Rows that are not whole blocks of int8's rotation stay as they are."""
        out = self._new_rows(len(x), x.size(1), x, quantization)
        if isinstance(out, Tensor):
            return x
        self._activate(x, out, gated=False)
        return out

    def _rounded_for(self, x: Matrix, weight: Matrix) -> Matrix:
        """Return `x` through `quantize_rows` if it is plain and the weights are in 8 bits, and else as it is."""
        if isinstance(weight, Quantized) and isinstance(x, Tensor):
            return self.quantize_rows(x, weight.format)
        return x

    def _activate(self, x: Tensor, out: Matrix, gated: bool) -> None:
        """Launch the kernel that writes `x`, or with `gated` its SwiGLU, in the format of `out`."""
        rows, width = out.shape
        block = choose_row_block(rows, width, self.card, "activate", format_of(out) == "int8")
        self._launch(
            rowwise.activate,
            (count_blocks(rows, block.rows),),
            *(x, self._hadamard_for(out), *unpack(out), rows, width),
            GATED=gated,
            ROWS=block.rows,
            BLOCK=block.columns,
            num_warps=block.warps,
        )

    @staticmethod
    def _new_parts(x: Matrix, weight: Matrix, tile: Tile) -> Tensor:
        """Allocate the parts of a branch. The splits of a depth are kept in float32, since they may cancel."""
        dtype = residual_dtype(weight.dtype) if tile.splits == 1 else torch.float32
        return unpack(x)[0].new_empty(tile.splits, x.shape[0], weight.shape[0], dtype=dtype)

    def _tile(self, x: Matrix, weight: Matrix, kind: ProductKind, is_adapted: bool = False) -> Tile | None:
        """Choose the kernel and the tile for a product of these operands. None leaves it to PyTorch."""
        columns, depth = weight.shape
        product = Product(x.shape[0], columns, depth, kind, format_of(weight), _group_of(x), is_adapted)
        return choose_tile(product, self.card)

    def _multiply(self, x: Matrix, weight: Matrix, out: Matrix, tile: Tile, gated: bool = False) -> None:
        """Write the product, or with `gated` its SwiGLU, to `out` through the kernel that `tile` names."""
        if tile.kernel == "matmul":
            self._launch_matmul(x, weight, out, tile, gated)
        elif tile.kernel == "preloading":
            self._launch_preloading(x, weight, out, tile)
        else:
            self._launch_gated_persistent(x, weight, out, tile)

    def _launch_matmul(self, x: Matrix, weight: Matrix, out: Matrix, tile: Tile, gated: bool) -> None:
        """Launch the product that runs on every card."""
        rows = x.shape[0]
        columns, depth = weight.shape
        split_depth = depth // tile.splits
        group = _group_of(x)
        bound = weight.gated_bound if isinstance(weight, Quantized) and format_of(out) == "fp8" else None
        self._launch(
            matmul.matmul,
            (count_blocks(rows, tile.rows), count_blocks(columns, tile.columns), tile.splits),
            *(*unpack(x), *unpack(weight), bound, *unpack(out), rows, columns, depth, split_depth),
            GATED=gated,
            FAST=self._on_gpu,
            GROUP=group,
            SCALE_EVERY=math.gcd(group, split_depth) if group % split_depth else 0,
            EVEN=split_depth % tile.depth == 0,
            WEIGHTS_LEFT=tile.weights_left,
            STAGES=tile.stages,
            BLOCK_M=tile.rows,
            BLOCK_N=tile.columns,
            BLOCK_K=tile.depth,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    def _launch_preloading(self, x: Matrix, weight: Matrix, out: Matrix, tile: Tile) -> None:
        """Launch Hopper's product for a few rows."""
        inputs, input_scales = unpack(x)
        weights, weight_scales = unpack(weight)
        self._launch(
            matmul.preloading,
            (len(weights) // tile.columns, tile.splits),
            *(_describe(inputs, [tile.rows, tile.depth]), input_scales),
            *(_describe(weights, [tile.columns, tile.depth]), weight_scales, out, len(inputs), len(weights)),
            GROUP=_group_of(x),
            PIECES=tile.stages,
            BLOCK_M=tile.rows,
            BLOCK_N=tile.columns,
            BLOCK_K=tile.depth,
            num_warps=tile.warps,
        )

    def _launch_gated_persistent(self, x: Matrix, weight: Matrix, out: Matrix, tile: Tile) -> None:
        """Launch Hopper's SwiGLU product for many rows."""
        inputs, input_scales = unpack(x)
        weights, weight_scales = unpack(weight)
        outputs, output_scales = unpack(out)
        rows, depth = inputs.shape
        width = outputs.size(1)
        tile_width = tile.columns // 2
        tiles = count_blocks(rows, tile.rows) * width // tile_width
        bound = weight.gated_bound if isinstance(weight, Quantized) else None
        self._launch(
            matmul.gated_persistent,
            (min(tile.residents * self.card.processors, tiles),),
            *(_describe(inputs, [tile.rows, tile.depth]), input_scales),
            *(_describe(weights.view(2, width, depth), [2, tile_width, tile.depth]), weight_scales, bound),
            *(_describe(outputs, [tile.rows, tile_width]), output_scales, rows, width, depth),
            BLOCK_M=tile.rows,
            BLOCK_N=tile_width,
            BLOCK_K=tile.depth,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
