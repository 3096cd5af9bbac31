from voxpool import LoRAConfig

__all__ = ["LoRAConfig"]
