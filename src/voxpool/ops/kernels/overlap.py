"""Overlapping a kernel's start with the end of the one before it."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr, LONG: tl.constexpr = False) -> None:
    """A short kernel lets the next one start at once. A long one waits first, or the whole graph would pile up."""
    if OVERLAP:
        if LONG:
            gdc_wait()
            gdc_launch_dependents()
        else:
            gdc_launch_dependents()
            gdc_wait()
