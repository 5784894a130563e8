"""Hooks with which a recorded autograd graph holds no memory, of the pool or of the model."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from xpufuse.runtime.backends.device_graphs import CannotRecord, is_capturing, unowned
from xpufuse.runtime.eligibility import PLAIN_TYPES
from xpufuse.runtime.torch_internals import running_node, storage_identity, version

# A pinned input's position, and how PyTorch would keep it.
Kept = tuple[int, Callable[[Tensor], Tensor]]

_NOTHING = torch.empty(0, device="cpu")


@dataclass(eq=False)
class _Saved:
    tensor: Tensor
    source: Kept | None


# The saved tensors, as the owners of the pool's memory.
Owners = dict[_Saved, Tensor]


class Saver:
    def __init__(self, device: torch.device, pinned: dict[int, Tensor]) -> None:
        """`pinned` has the stand-ins of those inputs, by position. Their version is 1."""
        self._device = device
        self._pinned = {storage_identity(each): (at, each) for at, each in pinned.items()}
        # Weakly, since what a call saves is dropped if its result reaches no output.
        self._saved: list[weakref.ref[_Saved]] = []
        self.kept: list[Kept] = []
        # What `kept` names, of the call whose backward pass is running.
        self._current: Sequence[Tensor] = ()
        # What that pass is to free, the node that it has reached, and what the node has unpacked.
        self._unread: Owners = {}
        self._reader: object = None
        self._read: Owners = {}

    def pack(self, tensor: Tensor) -> _Saved:
        if tensor.layout != torch.strided or type(tensor) not in PLAIN_TYPES:
            raise CannotRecord("it saves a sparse tensor or a tensor subclass")
        source = None
        if found := self._pinned.get(storage_identity(tensor)):
            at, whole = found
            if tensor.dtype != whole.dtype or tensor.is_conj() or tensor.is_neg():
                raise CannotRecord("it saves a parameter in another form")
            # A view keeps its storage when `.data` is replaced, and `.data` hides later writes.
            source = at, _itself if tensor is whole else Tensor.detach if version(tensor) else _data
        saved = _Saved(tensor.detach(), source)
        self._saved.append(weakref.ref(saved))
        return saved

    def disown(self) -> Owners:
        """After the forward pass. Returns the pool's memory that backward will read."""
        owners = {}
        for saved in filter(None, (each() for each in self._saved)):
            tensor = saved.tensor
            if saved.source is None:
                owners[saved] = tensor
                if tensor.device == self._device and not (tensor.is_conj() or tensor.is_neg()):
                    saved.tensor = unowned(tensor)
            elif saved.source not in self.kept:
                self.kept.append(saved.source)
        return owners

    def kept_of(self, args: Sequence[Any]) -> list[Tensor]:
        return [how(args[at]) for at, how in self.kept]

    @contextmanager
    def reading(self, kept: Sequence[Tensor], freed: Owners) -> Iterator[None]:
        """Within the block, the recorded autograd graph can run. `freed` is emptied as it does."""
        self._current, self._unread = kept, freed
        try:
            yield
        finally:
            self._current, self._unread, self._reader, self._read = (), {}, None, {}

    def unpack(self, saved: _Saved) -> Tensor:
        if self._reader is not running_node():  # A node may unpack a tensor twice.
            self._reader, self._read = running_node(), {}
        if saved in self._unread:
            self._read[saved] = self._unread.pop(saved)
        tensor = self._read.get(saved, saved.tensor)
        if saved.source is None:
            return tensor.cpu() if _is_read_by_the_host(tensor) else tensor
        whole = self._current[self.kept.index(saved.source)].detach()
        offset = whole.storage_offset() + tensor.storage_offset()
        return whole.as_strided(tensor.shape, tensor.stride(), offset)


class Discarder(Saver):
    """For a checkpoint's first pass, whose backward pass reads what the recomputation saves."""

    _versions_at_last_save: list[int] | None = None

    def pack(self, tensor: Tensor) -> _Saved:
        self._versions_at_last_save = self._versions()
        return super().pack(_NOTHING)

    def has_written_since_saving(self) -> bool:
        return self._versions_at_last_save != self._versions()

    def _versions(self) -> list[int]:
        return [version(each) for _, each in self._pinned.values()]


def _is_read_by_the_host(saved: Tensor) -> bool:
    """Two attention kernels look for their dropout's seed on the device only inside a graph."""
    if saved.dim() or saved.dtype != torch.int64 or is_capturing():
        return False
    name = running_node().name()
    return "EfficientAttention" in name or "FlashAttention" in name


def _itself(tensor: Tensor) -> Tensor:
    return tensor


def _data(tensor: Tensor) -> Tensor:
    return tensor.data
