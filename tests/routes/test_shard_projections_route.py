from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

from kernel_routes.routes.shard_projections.model import Sharder, ShardProjections


class PlainMethod:
    pass


def linear(rows, method=PlainMethod, dtype=torch.bfloat16, bias=False):
    module = torch.nn.Linear(8, rows, bias=bias).requires_grad_(False).to(dtype)
    module.quant_method = method()
    return module


def sharder(rank=0, ranks=4, unsupported_reason=None):
    return Sharder(
        SimpleNamespace(world_size=ranks, rank_in_group=rank), PlainMethod, unsupported_reason
    )


@pytest.mark.parametrize(
    ("module", "options", "reason"),
    [
        (linear(8, method=dict), {}, "quantized or repacked, by dict"),
        (linear(8, dtype=torch.float8_e4m3fn), {}, "quantized"),
        (linear(8, bias=True), {}, "bias"),
        (linear(8), {"ranks": 1}, "TP size is 1"),
        (linear(8), {"unsupported_reason": "LoRA"}, "LoRA"),
    ],
)
def test_a_declined_layer_stays_whole_and_the_report_says_why(module, options, reason):
    assert sharder(**options).shard(module, [8]) is None
    assert len(module.weight) == 8
    assert reason in ShardProjections(SimpleNamespace(model=module)).report().declined[""]


def test_ranks_take_their_rows_across_the_checkpoints_tensors():
    parts = [torch.randn(rows, 8).bfloat16() for rows in (7, 5, 8)]
    held = []
    for rank in range(4):
        module = linear(7 + 5 + 2)
        sharder(rank).shard(module, [7, 5])
        for index, part in enumerate(parts):
            module.weight.weight_loader(module.weight, part, index)
        held.append(module.weight)
    assert torch.equal(torch.cat([w[:3] for w in held] + [w[3:] for w in held]), torch.cat(parts))
    with pytest.raises(ValueError, match=r"shape \[7, 8\], not \[5, 8\]"):
        module.weight.weight_loader(module.weight, parts[1], 0)
