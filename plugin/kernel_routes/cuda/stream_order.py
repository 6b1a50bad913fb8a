"""Keeps work that shares one buffer in the order in which it was asked for, across streams."""

from typing import Any

import torch

from kernel_routes.cuda import bindings


def _capture_of(stream: Any) -> int | None:
    if not torch.cuda.is_current_stream_capturing():
        return None
    return int(bindings.load("driver").cuStreamGetCaptureInfo(stream.cuda_stream)[2])


class StreamOrder:
    """Within eager work and within one capture. Replays are for the caller to order."""

    def __init__(self) -> None:
        self._stream: Any = None
        self._capture: int | None = None

    def wait_for_previous(self, device: torch.device) -> None:
        stream = torch.cuda.current_stream(device)
        capture = _capture_of(stream)
        if self._stream is not None and self._stream != stream and self._capture == capture:
            stream.wait_stream(self._stream)
        self._stream, self._capture = stream, capture
