"""The large-batch, gated-residual and top-k kernels on ragged shapes."""

import dataclasses

import torch

from kernel_routes import tiles
from kernel_routes.cuda import device as devices
from kernel_routes.kernels.gemm import sm90_prefill_gemm
from kernel_routes.kernels.gemm.sm90_prefill_gemm import Schedule
from kernel_routes.kernels.gemm.sm90_stream_k import Cut
from kernel_routes.ops import (
    deterministic_ffn,
    deterministic_linear,
    gated_residual_down,
    gated_residual_mix,
    pack,
    packed_linear,
    repack,
    topk,
)
from kernel_routes.ops.embedding import packed_embedding
from support.ffn import output_and_gradients
from support.gated import weights_for
from support.tensors import gaussian, weight_with_escapes

for tokens, hidden, inner in ((37, 136, 1096), (200, 264, 72), (35, 77, 1031)):
    shapes = [(tokens, hidden)] * 2 + [(inner, hidden)] * 2 + [(hidden, inner)]
    tensors = [gaussian(*shape, scale=0.1, device="cuda") for shape in shapes]
    found = output_and_gradients(deterministic_ffn, *tensors)
    found.append(deterministic_linear(*tensors[1:3], gaussian(inner, device="cuda")))
    assert all(torch.isfinite(tensor.cpu()).all() for tensor in found)
for tokens, sizes in ((11, (216, 3, 24)), (131, (216, 3, 24)), (3, (27, 3, 5))):
    xn, down, up = weights_for(tokens, *sizes, "cuda")
    lowrank, _ = gated_residual_down(xn, down, *sizes[1:])
    assert torch.isfinite(gated_residual_mix(lowrank, xn, up, sizes[1]).cpu()).all()
# The first is long enough for each split to go round its ring.
for tokens, rows, columns in ((70, 132, 2560), (300, 36, 512), (40, 33, 77), (250, 16900, 456)):
    x, packed = gaussian(tokens, columns, device="cuda"), pack(weight_with_escapes(rows, columns))
    packed = dataclasses.replace(packed, data=packed.data.cuda())
    assert all(f(x, packed).cpu().isfinite().all() for f in (packed_linear, deterministic_linear))
PREFILLS = {
    Schedule(208): (301, 8584, 200),
    Schedule(128, 1, Cut.LAST_WAVE): (301, 264, 2120),
    Schedule(256, 1, Cut.TWO_WAVES): (270, 8584, 640),
    Schedule(160, 8): (170, 136, 1000),
    Schedule(128, 8, Cut.HALVES): (150, 136, 1024),
}
if devices.gpu(0).arch == tiles.HOPPER:
    for schedule, (tokens, rows, columns) in PREFILLS.items():
        x, packed = (
            gaussian(tokens, columns).cuda(),
            pack(weight_with_escapes(rows, columns).cuda()),
        )
        out = x.new_empty((tokens, rows))
        sm90_prefill_gemm.prepare(0, x, packed, out, schedule)(x, packed, None, out)
        assert out.cpu().isfinite().all()
for rows, columns in ((37, 200), (130, 1024)):
    weight = gaussian(rows, columns, device="cuda")
    packed = pack(weight)
    weight[:, ::2] = 0
    repack(packed, weight, grow=True)
    ids = torch.tensor([0, rows - 1, 17], device="cuda")
    assert torch.equal(packed_embedding(ids, packed).cpu(), weight[ids].cpu())
    assert packed_linear(weight[:3], packed).cpu().isfinite().all()
for length in (3, 1001, 9001, 70_001):
    scores = gaussian(2, length, dtype=torch.float32).cuda()
    assert topk(scores, torch.tensor([length, length - 2], device="cuda"), 512).cpu().max() < length
print("workload finished")
