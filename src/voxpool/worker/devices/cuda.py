"""The cards that PyTorch drives through `torch.cuda`: NVIDIA's, and AMD's in its ROCm build."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from voxpool.checkpoint.config import ModelConfig
from voxpool.config import Kernels, Quantization
from voxpool.worker.devices.base import Device, Event, Stream
from voxpool.worker.ops.reference import Ops

_MOST_STEP_TOKENS = 2048
_TOKENS_FOR_EACH_SLOT = 64


class CudaStream:
    """A CUDA stream beside the current one."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()

    def fork(self) -> AbstractContextManager[Any]:
        """Return a context whose work follows all work so far, and which later work does not wait for."""
        self._stream.wait_stream(torch.cuda.current_stream())
        return torch.cuda.stream(self._stream)

    def join(self) -> None:
        """Make later work wait for what was launched in `fork`."""
        torch.cuda.current_stream().wait_stream(self._stream)


class CudaGraphs:
    """CUDA graphs, captured on the current stream."""

    def new_pool(self) -> Any:
        """Return a pool of memory, which graphs that never run at the same time can share."""
        return torch.cuda.graph_pool_handle()

    def capture(self, function: Callable[[], None], pool: Any) -> Callable[[], None]:
        """Record the kernels that `function` launches, run them once, and return a function that replays them."""
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            function()
        finally:
            graph.capture_end()
        graph.replay()  # The first replay uploads the graph, which no request should wait for.
        return graph.replay


class CudaMemory:
    """The current card's memory."""

    def free_and_total(self) -> tuple[int, int]:
        """Return the bytes that no process holds, and the bytes of the whole card."""
        return torch.cuda.mem_get_info()

    def reserved(self) -> int:
        """Return the bytes that PyTorch holds in this process, for tensors and for later use."""
        return torch.cuda.memory_reserved()

    def release_unused(self) -> None:
        """Give back what PyTorch holds for later use."""
        torch.cuda.empty_cache()


class CudaDevice(Device):
    """An NVIDIA card. Steps are replayed as graphs, and launching one never waits for the card."""

    graphs = CudaGraphs()
    memory = CudaMemory()
    is_asynchronous = True
    was_tested = True

    def activate(self) -> None:
        """Make this the calling thread's card, and give the thread a stream of its own."""
        torch.cuda.set_device(self.torch_device)
        torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        torch.backends.cudnn.allow_tf32 = False  # Otherwise float32 convolutions would round their inputs to 10 bits.
        # cuDNN's attention builds a plan for each new shape, which would stall the step that first has it.
        torch.backends.cuda.enable_cudnn_sdp(False)

    def synchronize(self) -> None:
        """Wait for all work on the calling thread's stream."""
        torch.cuda.current_stream().synchronize()

    def new_stream(self) -> Stream:
        """Return a second stream."""
        return CudaStream()

    def new_event(self) -> Event:
        """Return an event whose waiter sleeps, and spins no core."""
        return torch.cuda.Event(blocking=True)

    def upload(self, tensor: Tensor) -> Tensor:
        """Copy a tensor from the host without waiting for the card."""
        return tensor.pin_memory().to(self.torch_device, non_blocking=True)

    def step_rows(self, model: ModelConfig) -> int:
        """Return the rows at which the DiT's narrowest products give each multiprocessor one tile of 128 by 256."""
        processors: int = torch.cuda.get_device_properties(self.torch_device).multi_processor_count
        return max(1, processors * 32 // (2 * model.dit_tokens))

    def step_tokens(self, slots: int) -> int:
        """Return more positions for more slots, so that a worker for a few streams needs little memory."""
        wanted = max(super().step_tokens(slots), _TOKENS_FOR_EACH_SLOT * slots)
        return min(_MOST_STEP_TOKENS, wanted)

    def decoder_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Return float16 for both 16-bit dtypes, since bfloat16 is too coarse for audio."""
        return torch.float16 if dtype.itemsize == 2 else torch.float32

    def make_ops(self, kernels: Kernels, model: ModelConfig, quantization: Quantization | None) -> Ops:
        """Return the operations that `kernels` names. Triton starts in the background, while the weights load."""
        if kernels != "torch":
            from voxpool.worker.ops.compiler import prepare_triton

            prepare_triton()
        return super().make_ops(kernels, model, quantization)


class RocmDevice(CudaDevice):
    """An AMD card. PyTorch gives it CUDA's whole interface, but no such card was tried."""

    was_tested = False
