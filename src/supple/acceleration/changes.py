"""Sees every change to a module: of a weight's memory, of which tensors and layers it has, and of any attribute.

A tensor's version would not do, since fused optimisers, PEFT's merges and writes through NumPy leave it as it was. So
the pages of the weights are watched. Where the system cannot do that, a weight is compared by its version, and by a
sample of its elements that any dense update changes.
"""

from __future__ import annotations

import torch

from supple.frontends.torch.attributes import Snapshot
from supple.frontends.torch.dirty_pages import Watch
from supple.frontends.torch.tensors import memory_of

_SAMPLES = 256
_READ_AT_EACH_CALL = "generation_config"


class Changes:
    def __init__(self, module: torch.nn.Module) -> None:
        self._module, self.attributes = module, Snapshot(module)
        self._tensors = list({id(x): x for _, x in self.attributes.tensors() if x.layout == torch.strided}.values())
        self._places = self._current_places()
        on_host = [x for x in self._tensors if x.is_cpu]
        # The storages are held, so that the watched memory stays mapped and no other tensor gets its address.
        self._storages, self._watch = [x.untyped_storage() for x in on_host], Watch(map(memory_of, on_host))
        self._unwatched = [x for x, is_watched in zip(on_host, self._watch.covered, strict=True) if not is_watched]
        self._unwatched += [x for x in self._tensors if x.is_cuda]
        self._sampled: dict[object, list[torch.Tensor]] = {}  # read together, since each read waits for a GPU
        for x in self._unwatched:
            flat = x.detach().as_strided((len(memory_of(x)) // x.itemsize,), (1,))
            self._sampled.setdefault((x.device, x.dtype), []).append(flat[:: len(flat) // _SAMPLES | 1])
        self._samples = self._current_samples()

    def accept_attributes(self) -> None:
        """Tracing may leave marks on a module, as a first call does."""
        self.attributes = Snapshot(self._module)

    def happened(self) -> bool:
        if self.attributes.has_changed():
            if not all(slot.name.startswith(_READ_AT_EACH_CALL) for slot in self.attributes.changes()):
                return True
            self.accept_attributes()
        if self._places != self._current_places() or self._watch.saw_a_write():
            return True
        return self._samples != self._current_samples()

    def _current_places(self) -> list[object]:
        return [(x.data_ptr(), x.dtype, x.shape, x.stride()) for x in self._tensors]

    def _current_samples(self) -> list[object]:
        samples = (torch.cat(views).cpu().view(torch.uint8).numpy().tobytes() for views in self._sampled.values())
        return [*samples, *(0 if x.is_inference() else x._version for x in self._unwatched)]
