"""Every path of the kernels on ragged shapes, with as little else on the GPU as can be."""

import dataclasses

import torch

from kernel_routes.ops import pack, pack_fp13, repack, unpack
from kernel_routes.tiles import Tile
from support.launches import decode
from support.tensors import assert_same_bits, gaussian, weight_with_escapes

AMPERE = (Tile(1, 8, 4), Tile(2, 16, 2), Tile(1, 32, 2))
CASES = [
    ((19, 50, 576), torch.bfloat16, AMPERE),
    ((2, 17, 17008), torch.bfloat16, AMPERE),
    ((3, 33, 1001), torch.bfloat16, AMPERE[:1]),
    ((1, 3, 24), torch.float16, AMPERE[:1]),
    ((9, 21, 1096), torch.float16, [Tile(1, 16, 1, 70)]),
    ((9, 21, 1096), torch.bfloat16, [Tile(1, 16, 1, 75)]),
]

for (tokens, rows, columns), dtype, tiles in CASES:
    lossy = pack_fp13(weight_with_escapes(rows, columns).to(dtype))
    weight = unpack(lossy)
    outdated = pack(gaussian(rows, columns).to(dtype), keep_original=True)
    repack(outdated, weight)
    current, outdated, lossy = (
        dataclasses.replace(stored, data=stored.data.cuda(), original=weight.cuda())
        for stored in (pack(weight), outdated, lossy)
    )
    x, bias = gaussian(tokens, columns, dtype=dtype).cuda(), gaussian(rows, dtype=dtype).cuda()
    outputs = []
    for tile in tiles:
        for forms in ([current, weight.cuda(), outdated], [lossy]):
            outputs += [out.cpu() for out in decode(x, forms, tile, bias)]
    for out in outputs:
        assert_same_bits(out, outputs[0])
print("workload finished")
