"""Keeps work that shares one buffer in the order in which it was asked for, across streams."""

from typing import Any

import torch

from kernel_routes.cuda import bindings


def _capture_of(stream: Any) -> int | None:
    if not torch.cuda.is_current_stream_capturing():
        return None
    return int(bindings.load("driver").cuStreamGetCaptureInfo(stream.cuda_stream)[2])


class StreamOrder:
    """Orders eager work, and work within one capture. The caller must order graph replays."""

    def __init__(self) -> None:
        self._stream: Any = None
        self._capture: int | None = None

    def wait_for_previous(self, device: torch.device) -> None:
        """Makes the current stream wait for the stream of the previous call."""
        stream = torch.cuda.current_stream(device)
        capture = _capture_of(stream)
        if self._stream is not None and self._stream != stream and self._capture == capture:
            stream.wait_stream(self._stream)
        self._stream, self._capture = stream, capture
