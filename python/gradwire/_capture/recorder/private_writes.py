"""Runs ops so that they change no tensor that was there before, even for a moment.

Another thread may be reading those, so writing to one and putting it back will not do. The first
write to a storage copies it, and from then on this thread's ops are given the copy.
"""

from typing import Any

import torch
from torch import Tensor, UntypedStorage

from gradwire import _torch
from gradwire._format import storages
from gradwire._objects.walking import map_instances, tensors_in
from gradwire._torch import redispatching


def _in_storage(tensor: Tensor, storage: UntypedStorage) -> Tensor:
    moved = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    moved.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    _torch.set_conjugate(moved, tensor.is_conj())
    _torch.set_negative(moved, tensor.is_neg())
    return moved


class PrivateWrites(redispatching.SideMode):
    def __init__(self) -> None:
        super().__init__()
        self._made: set[int | None] = {None}
        self._copies: dict[int | None, tuple[UntypedStorage, UntypedStorage]] = {}
        """By the id of either: a storage, which is kept so that its id is too, and its copy."""
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}
        """By id: a tensor, and another that has its values for this thread."""
        # Autograd counts a write after the mode has returned, and in the real tensor.
        self._counted: list[tuple[Tensor, int]] = []
        self._counted_in_graph: list[tuple[Tensor, int]] = []

    def run_op(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return redispatching.run(func, *args, **kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._uncount(self._counted)
        changes_shape = torch.Tag.inplace_view in func.tags
        for position, name in _torch.written_arguments(func).items():
            for tensor in tensors_in(args[position] if position < len(args) else kwargs.get(name)):
                if self.is_shared(tensor):
                    self._note_version(tensor, args)
                    if not changes_shape:
                        self._copy(tensor)
        originals: dict[int, Tensor] = {}

        def swap(tensor: Tensor) -> Tensor:
            private = self._private(tensor)
            originals[id(private)] = tensor
            return private

        if (self._copies or self._stand_ins) and not changes_shape:
            args, kwargs = map_instances(swap, (args, kwargs))
        result = self.run_op(func, args, kwargs)
        inputs = set(map(_torch.storage_id, tensors_in((args, kwargs))))
        # `torch.tensor` fills its result unseen. That of `from_numpy` cannot be resized.
        if func is torch.ops.aten.lift_fresh.default and result.untyped_storage().resizable():
            inputs.clear()
        self._made.update({*map(_torch.storage_id, tensors_in(result))} - inputs)
        if not originals:
            return result
        return map_instances(lambda tensor: originals.get(id(tensor), tensor), result)

    def is_shared(self, tensor: Tensor) -> bool:
        """Whether its memory was there before, so that others may see it."""
        return _torch.storage_id(tensor) not in self._made

    def _note_version(self, tensor: Tensor, args: Any) -> None:
        # Views notice by the count that their base has a new history, so there it has to stay.
        in_graph = torch.is_grad_enabled() and any(item.requires_grad for item in tensors_in(args))
        counted = self._counted_in_graph if in_graph else self._counted
        counted.append((tensor, _torch.version_of(tensor)))

    @staticmethod
    def _uncount(counted: list[tuple[Tensor, int]]) -> None:
        while counted:
            tensor, version = counted.pop()
            if _torch.version_of(tensor) != version:
                _torch.set_versions((tensor,), (version,))

    def _copy(self, tensor: Tensor) -> None:
        if _torch.dispatches_in_python(tensor):
            if id(tensor) not in self._stand_ins:
                self.stand_in(tensor, tensor.clone())
            return
        tensor = self._private(tensor)
        if self.is_shared(tensor) and _torch.storage_id(tensor) not in self._copies:
            storage = tensor.untyped_storage()
            pair = self._copies[_torch.storage_id(tensor)] = storage, storage.clone()
            self._copies[_torch.storage_id(self._private(tensor))] = pair

    def stand_in(self, tensor: Tensor, values: Tensor) -> None:
        self._stand_ins[id(tensor)] = tensor, values

    def _private(self, tensor: Tensor) -> Tensor:
        tensor = self._stand_ins.get(id(tensor), (tensor, tensor))[1]
        pair = self._copies.get(_torch.storage_id(tensor))
        return tensor if pair is None else _in_storage(tensor, pair[1])

    def as_it_is_now(self, tensor: Tensor) -> Tensor:
        """The tensor, or a copy of this thread's values if it has others."""
        with _torch.unobserved(), _torch.without_function_modes():
            private = self._private(tensor)
            return tensor if private is tensor else storages.snapshot(private)

    def restore(self) -> None:
        """Forgets the writes."""
        self._uncount(self._counted)
        self._uncount(self._counted_in_graph)
        self._copies.clear()
        self._stand_ins.clear()
