"""The memory that holds one weight in packed form, and whose address CUDA graphs keep."""

import dataclasses

import torch
from torch import Tensor

from kernel_routes import envs
from kernel_routes.cuda import device as devices
from kernel_routes.formats.stored import StoredWeight, Survey
from kernel_routes.kernels.formats import unpack
from kernel_routes.ops import packing
from kernel_routes.weights import round_trip


class PackedBuffer:
    def __init__(self, stored: StoredWeight) -> None:
        self.stored = stored
        self.is_captured = False  # A CUDA graph reads it.
        self._is_on_gpu = stored.data.is_cuda
        self._header = stored.header.tolist()

    def note_capture(self) -> None:
        """For each call that is about to read it."""
        if self._is_on_gpu and not self.is_captured:
            self.is_captured = torch._C._cuda_isCurrentStreamCapturing()

    def is_intact(self) -> bool:
        """False after a sleep that kept no backup, or a packing that was cut short."""
        header: list[int] = self.stored.header.tolist()
        return header == self._header

    def clear(self) -> None:
        """Zero bytes are zero values, in every format."""
        self.stored.make_room(Survey(0))
        self.stored.data.zero_()
        self._header = self.stored.header_words(0)
        self.stored.header.copy_(torch.tensor(self._header, device="cpu"))

    def pack(self, plain: Tensor) -> None:
        packing.repack(self.stored, plain, grow=True)
        self._header = self.stored.header.tolist()

    def pack_in_bands(self, source: Tensor) -> None:
        packing.repack_in_bands(self.stored, source)
        self._header = self.stored.header.tolist()

    def unpack(self) -> Tensor:
        device = devices.index_of(self.stored.data)
        if device is None:
            return packing.unpack(self.stored)
        return unpack.prepare(device, self.stored, self.stored.shape)(self.stored).contiguous()

    def holds(self, plain: Tensor) -> bool:
        return self.is_intact() and round_trip.comes_back(self.stored, plain)

    def fails_self_check(self, source: Tensor) -> bool:
        return envs.is_on(envs.SELF_CHECK, on_gpu=self._is_on_gpu) and not self.holds(source)

    def clone(self) -> "PackedBuffer":
        data = self.stored.portable_data().clone()
        return PackedBuffer(dataclasses.replace(self.stored, data=data))
