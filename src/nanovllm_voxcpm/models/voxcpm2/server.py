from nanovllm_voxcpm.pools import AsyncServerPool as AsyncVoxCPM2ServerPool
from nanovllm_voxcpm.pools import SyncServerPool as SyncVoxCPM2ServerPool

__all__ = ["AsyncVoxCPM2ServerPool", "SyncVoxCPM2ServerPool"]
