"""Ends the process, with the reason, when a gather on the GPU cannot finish.

Under graph replay no Python is running that could raise. Nor will a device-side assertion do:
the driver can hang in handling one while several processes share a GPU.
"""

import ctypes
import functools
import os
import sys
import threading
import time

from kernel_routes import envs
from kernel_routes.cuda import bindings
from kernel_routes.cuda.bindings import checked
from kernel_routes.cuda.launch import in_context

_POLL_SECONDS = 0.25
# By csrc/comm/gather.cu's Fault.
_MESSAGES = {
    1: f"gave up waiting for rank {{}} in a gather ({envs.GATHER_TIMEOUT.name})",
    2: "gathers tensors of other sizes than rank {} does",
}


def _watch(alarm: ctypes.c_uint64) -> None:
    while not alarm.value:
        time.sleep(_POLL_SECONDS)
    fault, rank, peer = (alarm.value >> shift & 0xFFFF for shift in (32, 16, 0))
    message = f"kernel-routes: rank {rank} {_MESSAGES[fault].format(peer)}, and exits."
    try:
        print(message, file=sys.stderr, flush=True)
    finally:
        os._exit(1)


@functools.cache
def alarm_address(device: int) -> int:
    """The address of a watched word in host memory, which the kernel can write."""
    driver = bindings.load("driver")
    flags = driver.CU_MEMHOSTALLOC_PORTABLE | driver.CU_MEMHOSTALLOC_DEVICEMAP
    with in_context(device):
        address = int(checked(driver.cuMemHostAlloc(8, flags)))
    alarm = ctypes.c_uint64.from_address(address)
    alarm.value = 0
    threading.Thread(target=_watch, args=(alarm,), name="gather watchdog", daemon=True).start()
    return address
