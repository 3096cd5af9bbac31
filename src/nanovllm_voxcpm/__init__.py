"""voxpool under the import names of nano-vllm-voxcpm, so that programs written for it run unchanged."""

from voxpool import VoxCPM, __version__

__all__ = ["VoxCPM", "__version__"]
