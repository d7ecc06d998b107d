"""anyshard as the storage behind torch.distributed.checkpoint's own save and load."""

from anyshard.torch._dcp.reader import StorageReader
from anyshard.torch._dcp.writer import StorageWriter

__all__ = ["StorageReader", "StorageWriter"]
