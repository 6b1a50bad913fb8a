"""Run in an engine's environment: RoPE's outer product by each matmul of its invariant mode."""

import importlib
import sys

import torch

_MODULES = {
    "vllm": "vllm.model_executor.determinism.batch_invariant",
    "sglang": "sglang.srt.batch_invariant_ops.batch_invariant_ops",
}
_KERNELS = ("bmm_kernel", "bmm_kernel_persistent", "matmul_kernel_persistent")


class KernelReachedError(Exception):
    pass


class NoKernel:
    """On the CPU, where Triton has no TF32 to round to."""

    def __getitem__(self, grid):
        raise KernelReachedError


def assert_exact(found, expected):
    assert found.is_contiguous()
    assert torch.equal(found.view(torch.int32), expected.view(torch.int32))


def main(engine, device):
    importlib.import_module(f"kernel_routes.engines.{engine}").register()
    mode = importlib.import_module(_MODULES[engine])
    frequencies = (5e5 ** -(torch.arange(64, device=device) / 64)).view(1, 64, 1).expand(2, -1, -1)
    positions = torch.arange(4000.0, 4600.0, device=device).view(2, 1, 300)
    angles, bias = (frequencies.double() * positions.double()).float(), positions[1, 0]
    if device == "cuda":
        mode.enable_batch_invariant_mode()
        assert_exact(frequencies @ positions, angles)
        assert_exact(frequencies[0] @ positions[0], angles[0])
        assert_exact(torch.bmm(frequencies, positions), angles)
        wide = torch.ones(2, 64, 64, device=device)
        assert_exact(wide @ wide, 64 * wide)  # Still the engine's.
    else:
        vars(mode).update(dict.fromkeys(_KERNELS, NoKernel()))
    out = torch.zeros_like(angles)
    assert_exact(mode.bmm_batch_invariant(frequencies, positions), angles)
    assert mode.bmm_batch_invariant(frequencies, positions, out=out) is out
    assert_exact(out, angles)
    assert_exact(mode.mm_batch_invariant(frequencies[0], positions[0]), angles[0])
    assert_exact(mode.addmm_batch_invariant(bias, frequencies[0], positions[0]), angles[0] + bias)
    if engine == "vllm":
        assert_exact(mode.matmul_batch_invariant(frequencies, positions), angles)
    print("exact")


if __name__ == "__main__":
    main(*sys.argv[1:])
