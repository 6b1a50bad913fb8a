"""Every path of the kernels on ragged shapes, with as little else on the GPU as can be."""

import torch

from kernel_routes.ops import linear_cuda, pack, repack
from kernel_routes.ops.tiles import Tile
from support.tensors import assert_same_bits, gaussian, weight_with_escapes

for tokens, rows, columns in [(19, 50, 576), (2, 17, 17008), (3, 33, 1001), (1, 3, 24)]:
    weight = weight_with_escapes(rows, columns)
    current, outdated = pack(weight), pack(gaussian(rows, columns), keep_original=True)
    repack(outdated, weight)
    x, bias, weight = gaussian(tokens, columns, device="cuda"), gaussian(rows).cuda(), weight.cuda()
    outputs = []
    for tile in (Tile(1, 8, 4), Tile(2, 16, 2), Tile(1, 32, 2)):
        for packed in (None, current.data.cuda(), outdated.data.cuda()):
            out = torch.empty(tokens, rows, dtype=torch.bfloat16, device="cuda")
            linear_cuda.launch(out, x, weight, packed, bias, tile)
            outputs.append(out.cpu())
    for out in outputs:
        assert_same_bits(out, outputs[0])
print("workload finished")
