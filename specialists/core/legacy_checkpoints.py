"""A restricted reader for the checkpoint format of PyTorch 1.5 and older, in which the paper's specialists are stored.

PyTorch reads this format only by executing the callables that a file names. This reader allows only tensors and dicts.
A file is five pickles (magic number, protocol version, system information, content and storage keys), followed by the
element count and the raw bytes of each storage.
"""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class _TensorUnpickler(pickle.Unpickler):
    """Unpickles `file`, and adds its storages to `storages` as empty tensors of at most `max_bytes` in total."""

    def __init__(self, file: BinaryIO, storages: dict[str, Tensor], max_bytes: int) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages = storages
        self.remaining_bytes = max_bytes

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, *_: Tensor.as_strided(storage, shape, strides, offset)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch" | "torch.cuda", _ if name in STORAGE_DTYPES:
                return STORAGE_DTYPES[name]
        raise pickle.UnpicklingError(f"the global {module}.{name} is not allowed")

    def persistent_load(self, persistent_id: Any) -> Tensor:
        """Return the storage for `persistent_id`. It is uninitialized until all pickles have been read."""
        _, dtype, key, _, element_count, view_metadata = persistent_id
        if key not in self.storages:
            self.remaining_bytes -= element_count * dtype.itemsize
            if self.remaining_bytes < 0:
                raise pickle.UnpicklingError(f"storage {key!r} of {element_count} elements exceeds the file size")
            self.storages[key] = torch.empty(element_count, dtype=dtype)
        if view_metadata is not None:
            raise pickle.UnpicklingError(f"storage {key!r} is a view, which is not supported")
        return self.storages[key]


def read_legacy_checkpoint(path: Path) -> Any:
    """Read a legacy checkpoint without executing code from it.

    Args:
        path: A file that `torch.save` wrote in its pre-zip format.

    Returns:
        The saved object, with all tensors on the CPU.

    Raises:
        pickle.UnpicklingError: If the file names a disallowed global, is truncated or is not a checkpoint. A corrupt
            pickle can also raise other exception types.
    """
    storages: dict[str, Tensor] = {}
    with path.open("rb") as file:
        file_size = path.stat().st_size
        pickles = (_TensorUnpickler(file, storages, file_size).load() for _ in range(5))
        magic_number, _, _, content, storage_keys = pickles
        if magic_number != torch.serialization.MAGIC_NUMBER or sorted(storage_keys) != sorted(storages):
            raise pickle.UnpicklingError("the magic number or the storage keys are invalid")
        for key in storage_keys:
            storage = storages[key]
            element_count = int.from_bytes(file.read(8), "little")
            if element_count != len(storage) or file.readinto(storage.numpy()) != storage.nbytes:
                raise pickle.UnpicklingError(f"storage {key!r} is truncated")
    return content
