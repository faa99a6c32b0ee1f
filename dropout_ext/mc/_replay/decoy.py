"""Memory that shows whether anything has touched it.

A PyTorch that was built without GPU support cannot take a tensor's storage away. There, hollow tensors point into a
sparse file instead. Linux gives that file its first page when any code reads or writes it, from any thread.
"""

import ctypes
import mmap
import os
import weakref

import torch
from torch import Tensor

from ..._core import torch_private
from ..._watch.recorder import CannotRecord

_LEAST_BYTES = 1 << 24
_CLOSE_ON_EXEC = 1


class Decoy:
    def __init__(self) -> None:
        self._file = ctypes.CDLL(None).memfd_create(b"dropout_ext", _CLOSE_ON_EXEC)  # some builds of `os` lack it
        weakref.finalize(self, os.close, self._file)
        self._storages: list[torch.UntypedStorage] = []

    def take_the_place_of(self, x: Tensor) -> None:
        """Points ``x`` at the decoy, with its shape and strides unchanged."""
        if not x.is_cpu:
            raise CannotRecord(f"this PyTorch cannot hide the memory of a tensor on {x.device}")
        nbytes = x.untyped_storage().nbytes()
        if not self._storages or self._storages[-1].nbytes() < nbytes:
            os.ftruncate(self._file, size := max(_LEAST_BYTES, 2 * nbytes))
            whole = torch.frombuffer(mmap.mmap(self._file, size), dtype=torch.uint8)
            torch_private.refuse_pointers(whole)  # NumPy or DLPack could keep one, and read it after the pass
            self._storages.append(whole.untyped_storage())
        x.data = x.new_empty(0).set_(self._storages[-1], x.storage_offset(), x.shape, x.stride())

    def was_reached(self) -> bool:
        """Whether it has been read or written, or a view of it is left. Ask once no hollow tensor is."""
        return os.fstat(self._file).st_blocks > 0 or any(map(torch_private.tensors_on, self._storages))
