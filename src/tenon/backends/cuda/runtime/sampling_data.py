"""The tables and masks that the sampling kernels read, on their way to the GPU and while they stay there."""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from tenon.backends.cuda.runtime.device import Device
from tenon.core.sampling import ENTRY
from tenon.util.maths import ceil_div

TABLE_BYTES = STEP_BYTES = 1 << 19  # of the device's memory at first
MASK_BYTES = 8 << 20  # the first mask makes room for twice so many


class DeviceBuffer:
    """Memory on the device that can grow, and then loses what it held."""

    def __init__(self, device: Device, size: int) -> None:
        self._device = device
        self.address, self.size = device.allocate(size), size

    def require(self, size: int) -> None:
        if size > self.size:
            smaller = self.address
            self.address, self.size = self._device.allocate(2 * size), 2 * size
            self._device.free(smaller)


class Staging:
    """Pinned memory for one step's uploads, so that none of them waits for the device."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._memory: NDArray[np.uint8] = np.empty(0, np.uint8)
        self._used = 0

    def reset(self) -> None:
        """Makes the memory free again. The step that last used it must have ended."""
        self._used = 0

    def upload(self, address: int, data: bytes, masks: Sequence[NDArray[np.uint32]] = ()) -> None:
        """Queues a copy of `data`, which is whole words, and after it of `masks`."""
        size = len(data) + 4 * sum(map(len, masks))
        if self._used + size > len(self._memory):  # the smaller memory stays, for the uploads that are under way
            self._memory = self._device.allocate_host(max(2 * (self._used + size), STEP_BYTES))
        staged = self._memory[self._used : self._used + size]
        np.concatenate([np.frombuffer(data, np.uint32), *masks], out=staged.view(np.uint32))
        self._used += size
        self._device.upload(address, staged)


class Tables:
    """Keeps samplers' tables on the device, where samplers with equal ones share them.

    New ones go behind the last. When there is no more room all are dropped, and those still in use are sent again.
    """

    def __init__(self, device: Device, vocab: int, span_tokens: int) -> None:
        self.addresses = {b"": 0}
        self._buffer = DeviceBuffer(device, TABLE_BYTES)
        self._used = 0
        self._span_starts = span_tokens * np.arange(ceil_div(vocab, span_tokens) + 1)

    def keep(self, tables: Collection[bytes], staging: Staging) -> None:
        """Sees to it that `addresses` has all of `tables`."""
        new = {table: self._indexed(table) for table in tables if table not in self.addresses}
        if not new:
            return
        if self._used + sum(map(len, new.values())) > self._buffer.size:
            self.addresses, self._used = {b"": 0}, 0
            new = {table: self._indexed(table) for table in tables if table}
            self._buffer.require(2 * sum(map(len, new.values())))
        staging.upload(self._buffer.address + self._used, b"".join(new.values()))
        for table, data in new.items():
            address = self._buffer.address + self._used
            self._used += len(data)
            self.addresses[table] = address

    def _indexed(self, table: bytes) -> bytes:
        """A `Table` of kernels/sampling.cuh."""
        return np.frombuffer(table, ENTRY)["token"].searchsorted(self._span_starts).astype(np.int64).tobytes() + table


class Masks:
    """Keeps masks on the device, as `Tables` does tables. One that comes again is the same array, unchanged."""

    def __init__(self, device: Device) -> None:
        self._buffer = DeviceBuffer(device, 4)
        self._kept: list[NDArray[np.uint32]] = []  # so that no other array gets one's id
        self._addresses: dict[int, int] = {}  # by id
        self._used = 0

    def addresses(self, masks: list[NDArray[np.uint32] | None], staging: Staging) -> list[int]:
        """Where each mask is, or 0 for None. Uploads the new ones."""
        new = {id(mask): mask for mask in masks if mask is not None and id(mask) not in self._addresses}
        if self._used + sum(mask.nbytes for mask in new.values()) > self._buffer.size:
            self._kept, self._addresses, self._used = [], {}, 0
            new = {id(mask): mask for mask in masks if mask is not None}
            self._buffer.require(max(sum(mask.nbytes for mask in new.values()), MASK_BYTES))
        if new:
            staging.upload(self._buffer.address + self._used, b"", list(new.values()))
        for key, mask in new.items():
            address = self._buffer.address + self._used
            self._kept.append(mask)
            self._used += mask.nbytes
            self._addresses[key] = address
        return [self._addresses.get(id(mask), 0) for mask in masks]
