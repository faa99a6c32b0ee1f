"""Follows where each block of memory in a pass comes from."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .operators import Operator, results_of, storage_of, tensors_in

_NO_DRAWS: frozenset = frozenset()
_IMAGE_MAKERS = ("conv2d", "conv_transpose2d")


class Memory:
    """What is known of one storage. It is an attribute of that storage, so every view finds it."""

    __slots__ = ("aliases", "draws", "is_activation", "is_image", "is_new", "maker", "origins", "sampled")

    def __init__(self, origins: "Origins", is_new: bool = True) -> None:
        self.origins, self.is_new = origins, is_new  # new memory was allocated in this pass
        self.is_activation = False  # it depends on the inputs or on a weight
        self.is_image = False  # it comes from a convolution
        self.draws = _NO_DRAWS  # the random draws that it depends on, if it is no activation
        self.maker = ""  # the operator that wrote it last
        self.aliases: list[weakref.ref] = []
        self.sampled: Any = None  # the recorder's note, if it differs between samples


def was_written(x: Tensor) -> bool:
    """For a pass's clone of one of the model's tensors. Memory that the pass has not followed counts as written."""
    memory = getattr(storage_of(x), "dropout_ext_memory", None)
    return memory is None or bool(memory.maker)


class Origins:
    """The identity of a pass, as its blocks of memory know it."""

    def memory_of(self, x: Tensor) -> Memory | None:
        """None for a tensor that is older than the pass and that the pass has not written, such as a weight."""
        memory = getattr(storage_of(x), "dropout_ext_memory", None)
        return memory if memory is not None and memory.origins is self else None

    def claim(self, x: Tensor, is_new: bool = True) -> Memory:
        memory = Memory(self, is_new)
        memory.aliases.append(weakref.ref(x))
        if (storage := storage_of(x)) is not None:
            storage.dropout_ext_memory = memory
        return memory

    def is_activation(self, x: Tensor) -> bool:
        memory = self.memory_of(x)
        return x.dim() > 1 if memory is None else memory.is_activation

    def note(self, operator: Operator, inputs: list[Tensor], written: Sequence[Tensor], out: Any) -> None:
        """Notes the results of an operator that has just run."""
        is_activation = is_image = False
        draws, storages = _NO_DRAWS, []
        for x in () if operator.is_factory else inputs:
            storages.append(storage := storage_of(x))
            memory = getattr(storage, "dropout_ext_memory", None)
            if memory is None or memory.origins is not self:
                is_activation = is_activation or x.dim() > 1
            else:
                is_activation, is_image = is_activation or memory.is_activation, is_image or memory.is_image
                draws = draws | memory.draws if memory.draws else draws

        changed = [(x, self.memory_of(x)) for x in written]
        for x in (out,) if type(out) is Tensor else tensors_in(results_of(out)):
            if (storage := storage_of(x)) is None:
                continue
            if not (operator.may_alias and storage in storages):
                changed.append((x, self.claim(x)))
            elif (memory := self.memory_of(x)) and not written:
                memory.aliases.append(weakref.ref(x))
        for x, memory in changed:
            if memory is not None:
                # Draws that are compared with an activation make a mask all the same.
                memory.is_activation = is_activation and not (draws and x.dtype == torch.bool)
                memory.draws = _NO_DRAWS if memory.is_activation else draws
                memory.is_image = (is_image or operator.name in _IMAGE_MAKERS) and x.dim() == 4
                memory.maker = operator.name
