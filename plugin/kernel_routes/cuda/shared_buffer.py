"""Device memory that other processes can map.

It comes from the driver: torch's expandable segments cannot be exported, and an engine's sleep
mode would wipe its pools.
"""

import ctypes

from kernel_routes.cuda import bindings
from kernel_routes.cuda.bindings import checked
from kernel_routes.cuda.launch import in_context

_HANDLE_BYTES = 64


class SharedBuffer:
    """It lives until `close` or the end of the process, since captured graphs hold its address."""

    def __init__(self, device: int, address: int, *, is_own: bool) -> None:
        self.address = address
        self._device = device
        self._is_own = is_own
        self._driver = bindings.load("driver")

    @classmethod
    def allocate(cls, device: int, nbytes: int) -> "SharedBuffer":
        with in_context(device):
            address = checked(bindings.load("driver").cuMemAlloc(nbytes))
        return cls(device, int(address), is_own=True)

    @classmethod
    def open(cls, device: int, handle: bytes) -> "SharedBuffer":
        driver = bindings.load("driver")
        ipc_handle = driver.CUipcMemHandle()
        ctypes.memmove(ipc_handle.getPtr(), handle, _HANDLE_BYTES)
        flags = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        with in_context(device):
            address = checked(driver.cuIpcOpenMemHandle(ipc_handle, flags))
        return cls(device, int(address), is_own=False)

    def handle(self) -> bytes:
        with in_context(self._device):
            ipc_handle = checked(self._driver.cuIpcGetMemHandle(self.address))
        return ctypes.string_at(ipc_handle.getPtr(), _HANDLE_BYTES)

    def fill(self, word: int, first: int, count: int) -> None:
        """Writes that many 32-bit words, and waits for it."""
        with in_context(self._device):
            checked(self._driver.cuMemsetD32(self.address + 4 * first, word, count))
            checked(self._driver.cuCtxSynchronize())

    def first_words(self, count: int) -> list[int]:
        words = (ctypes.c_uint32 * count)()
        with in_context(self._device):
            checked(self._driver.cuMemcpyDtoH(ctypes.addressof(words), self.address, 4 * count))
        return list(words)

    def close(self) -> None:
        release = self._driver.cuMemFree if self._is_own else self._driver.cuIpcCloseMemHandle
        with in_context(self._device):
            release(self.address)
