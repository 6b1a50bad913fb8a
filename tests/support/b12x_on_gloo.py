"""The real b12x package on the CPU. Its checks, plans and preparation run; Gloo moves the bytes."""

import dataclasses
import importlib.abc
import importlib.machinery
import sys
from unittest import mock

import torch
import torch.distributed as dist


class _AbsentCompiler(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ("cutlass", "tvm_ffi", "triton"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return mock.MagicMock(__path__=[])

    def exec_module(self, module):
        pass


def install(stack):
    """Until the stack closes. Returns a list that gains each launch's row widths."""
    sys.meta_path.append(_AbsentCompiler())
    import b12x.comm.pcie as pcie
    from b12x.comm.pcie import _dcp_preparation, pcie_dcp_a2a

    real, real_plan, launches = pcie.DcpAllToAll, pcie.plan, []

    def from_exchange_group(*, exchange_group, stream_affine, device, **sizes):
        size = exchange_group.size()
        layout = pcie_dcp_a2a._staging_layout(signal_bytes=1, world_size=size, **sizes)
        runtime = real(
            rank=exchange_group.rank(),
            world_size=size,
            device=device,
            signal_ptrs=[0] * size,
            staging0_ptrs=[0] * size,
            staging1_ptrs=[layout.slot_bytes] * size,
            output_capacity_elems=layout.output_capacity_elems,
            lse_offset=layout.lse_offset,
            lse_capacity=layout.lse_capacity,
            ext_module=mock.Mock(),
            **sizes,
        )

        def launch(*tensors, **_):
            inputs, outputs = tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]
            launches.append([x.shape[-1] * x.itemsize for x in inputs])
            for x, out in zip(inputs, outputs, strict=True):
                assert x.data_ptr() % 16 == out.data_ptr() % 16 == 0
                parts = [torch.empty_like(x, dtype=torch.uint8) for _ in range(size)]
                dist.all_gather(parts, x.view(torch.uint8), exchange_group)
                out.view(torch.uint8).copy_(torch.cat(parts, 1))

        runtime._launch_all_gather_heads = runtime._launch_all_gather_pair = launch
        return runtime

    def plan_for_no_gpu(*args, **kwargs):
        plan = real_plan(*args, **kwargs)
        return dataclasses.replace(plan, _device=None, _compile_jobs=lambda *_: ())

    for patch in (
        mock.patch.object(pcie, "plan", plan_for_no_gpu),
        mock.patch.object(pcie, "is_supported", autospec=True, return_value=True),
        mock.patch.object(
            real, "from_exchange_group", autospec=True, side_effect=from_exchange_group
        ),
        mock.patch.object(
            _dcp_preparation, "compile_dcp_surface", return_value={False: None, True: None}
        ),
    ):
        stack.enter_context(patch)
    return launches
