"""Sets a model's training flags for one pass, and afterwards undoes whatever the pass did to it."""

from collections.abc import Container, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ._operators import storage_of, tensors_in


def _set_flag(module: nn.Module, training: bool) -> None:
    # Not through train(), which recurses and may be overridden to rewrite weights.
    if module.training != training:
        module.training = training


class SavedState:
    """The attributes of every module, and a copy of each of their tensors and the inputs that gets overwritten."""

    def __init__(self, modules: Mapping[str, nn.Module], inputs: Any) -> None:
        for name, module in modules.items():
            if "_initialize_hook" in vars(module):
                raise RuntimeError(f"{name or 'the model'} is a lazy module with no weights yet: run the model first")
        self._modules, self._inputs = modules, inputs
        self._flags = [(module, module.training) for module in modules.values()]
        self._tables: list[tuple[dict, dict]] = [
            (table, table.copy())
            for module in modules.values()
            for table in (vars(module), module._buffers, module._parameters)
            if isinstance(table, dict)  # TorchScript keeps its tensors elsewhere
        ]
        self.overwritten: dict[torch.UntypedStorage | None, tuple[Tensor, torch.UntypedStorage]] = {}
        self._rebound: list[tuple[Tensor, Tensor]] = []

    def set_flags(self, training: Container[str]) -> None:
        for name, module in self._modules.items():
            _set_flag(module, name in training)

    @cached_property
    def _storages(self) -> set[torch.UntypedStorage | None]:
        tensors = tensors_in(tree_leaves(self._inputs))
        for module in self._modules.values():
            tensors += [x for x in (*module._buffers.values(), *module._parameters.values()) if x is not None]
            tensors += [value for value in vars(module).values() if type(value) is Tensor]
        return set(map(storage_of, tensors)) - {None}

    def before_write(self, x: Tensor, reshapes: bool = False) -> None:
        if (storage := storage_of(x)) in self._storages:
            if storage not in self.overwritten:
                self.overwritten[storage] = x, x.untyped_storage().clone()
            if reshapes:
                self.before_rebinding(x)

    def before_rebinding(self, x: Tensor) -> None:
        """For ``x.data = ...``."""
        self._rebound.append((x, x.data))

    def changed(self) -> set[str]:
        """The names of the buffers and parameters that the pass has written or replaced."""
        kept = {id(value) for _, saved in self._tables for value in saved.values()} - {id(x) for x, _ in self._rebound}
        return {
            f"{path}.{name}".lstrip(".")
            for path, module in self._modules.items()
            for name, x in (*module.named_buffers(recurse=False), *module.named_parameters(recurse=False))
            if storage_of(x) in self.overwritten or (id(x) not in kept and isinstance(module._buffers, dict))
        }

    def restore(self) -> None:
        for x, data in reversed(self._rebound):
            x.data = data
        for storage, (_, saved) in self.overwritten.items():
            assert storage is not None
            storage.copy_(saved)
        # Plain attributes go back too, since a cached buffer and the length noted beside it have to agree.
        for table, entries in self._tables:
            table.update(entries)
            if len(table) != len(entries):
                for name in table.keys() - entries.keys():
                    del table[name]
        for module, training in self._flags:
            _set_flag(module, training)
