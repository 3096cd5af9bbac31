from voxpool import WorkerDiedError

__all__ = ["WorkerDiedError"]
