"""The Python interface."""

from voxpool.api.engine import AsyncVoxCPM
from voxpool.api.factory import VoxCPM
from voxpool.api.sync import SyncVoxCPM

__all__ = ["AsyncVoxCPM", "SyncVoxCPM", "VoxCPM"]
