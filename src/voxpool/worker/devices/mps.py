"""The GPU of Apple silicon."""

import torch

from voxpool.worker.devices.base import Device


class MpsDevice(Device):
    """Apple's GPU. It shares the host's memory, so the KV cache has a fixed size, as on the CPU."""

    def __init__(self, name: str) -> None:
        """Clips are encoded on the CPU, since two threads cannot safely fill PyTorch's one Metal command buffer."""
        super().__init__(name)
        self.clip_device = torch.device("cpu")

    def synchronize(self) -> None:
        """Wait for all work on the GPU."""
        torch.mps.synchronize()
