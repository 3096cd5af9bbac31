from nanovllm_voxcpm.pools import AsyncServerPool as AsyncVoxCPMServerPool
from nanovllm_voxcpm.pools import SyncServerPool as SyncVoxCPMServerPool

__all__ = ["AsyncVoxCPMServerPool", "SyncVoxCPMServerPool"]
