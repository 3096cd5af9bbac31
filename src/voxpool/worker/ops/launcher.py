"""Launching Triton kernels on one card, and compiling them ahead of their first launch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from voxpool.config import Quantization
from voxpool.worker.ops.compiler import Compiler
from voxpool.worker.ops.quantized import FP8, ROTATION_BLOCK, Matrix, Quantized, format_of, hadamard
from voxpool.worker.ops.reference import Ops
from voxpool.worker.ops.tiles import CardLimits

_INTERPRETER_LIMITS = CardLimits(processors=8, shared_bytes=1 << 16, generation=0)


def unpack(matrix: Matrix) -> tuple[Tensor, Tensor | None]:
    """Return a matrix's values and scales, as kernels take them. A plain tensor has no scales."""
    if isinstance(matrix, Quantized):
        return matrix.values, matrix.scales
    return matrix, None


class Launcher(Ops):
    """What all operations that launch kernels share. On a CPU device, the kernels run in Triton's interpreter."""

    has_kernels = True

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self.card = _INTERPRETER_LIMITS
        if self._on_gpu:
            card: Any = torch.cuda.get_device_properties(device)  # PyTorch's type stubs lack one of its fields.
            self.card = CardLimits(card.multi_processor_count, card.shared_memory_per_block_optin, card.major)
        self._compiler: Compiler | None = None  # It exists only during a dry run.

    def compile(self, dry_run: Callable[[], object]) -> None:
        """Build and load the kernels that `dry_run` would launch, without launching any."""
        self._begin_compiling(dry_run).load()

    def _begin_compiling(self, dry_run: Callable[[], object]) -> Compiler:
        """Call `dry_run` with every launch turned into a job for the compiler, which is returned.

        If `dry_run` raises, launches go on being only compiled, until a later dry run ends well.
        """
        compiler = self._compiler or Compiler()  # A dry run that ran out of memory has left its own.
        self._compiler = compiler
        self.is_dry_run = True
        dry_run()
        self._compiler = None
        self.is_dry_run = False
        return compiler

    def _launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        """Launch a kernel with the options that all share. In a dry run, only begin to compile it."""
        options["OVERLAP"] = self.card.overlaps_kernels
        options["launch_pdl"] = self.card.overlaps_kernels
        options["sanitize_overflow"] = False  # These checks run only when debugging, but are slow to write out.
        options["enable_fp_fusion"] = True  # The kernels were tuned with it, and Triton 3.10 turns it off.
        if self._compiler:
            self._compiler.add(kernel, grid, args, options)
        else:
            kernel[grid](*args, **options)

    def _new_rows(self, rows: int, width: int, like: Matrix, quantize: Quantization | None, group: int = 0) -> Matrix:
        """Allocate a kernel's result on the device of `like`, in the format `quantize` or else in its dtype.

        `group` is the number of int8 columns that the kernel rounds together, if that is not the whole row. Where they
        are not whole blocks of the rotation, the result is left in 16 bits, for the product to round.
        """
        template = unpack(like)[0]
        if quantize == "fp8":
            values = template.new_empty(rows, width, dtype=FP8)
            return Quantized(values, template.new_empty(rows, dtype=torch.float32), like.dtype)
        group = group or width
        if quantize == "int8" and group % ROTATION_BLOCK == 0:
            values = template.new_empty(rows, width, dtype=torch.int8)
            scales = template.new_empty(width // group, rows, dtype=torch.float32)
            return Quantized(values, scales.squeeze(0), like.dtype)
        return template.new_empty(rows, width, dtype=like.dtype)

    def _hadamard_for(self, matrix: Matrix) -> Tensor | None:
        """Return the rotation that a kernel needs to write an int8 matrix, or None for any other format."""
        if format_of(matrix) != "int8":
            return None
        return hadamard(ROTATION_BLOCK, matrix.dtype, unpack(matrix)[0].device)
