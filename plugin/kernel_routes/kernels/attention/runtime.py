"""Compiles and loads the top-k kernels that `heuristics` may choose, ahead of any call."""

from kernel_routes.cuda import device as devices
from kernel_routes.cuda import launch
from kernel_routes.kernels.attention import heuristics, topk


def preload_topk(device: int) -> None:
    for schedule in heuristics.topk_schedules(devices.gpu(device)):
        launch.load_kernel(topk.kernel_spec(schedule), device)
