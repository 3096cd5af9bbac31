from voxpool import VoxCPM

__all__ = ["VoxCPM"]
