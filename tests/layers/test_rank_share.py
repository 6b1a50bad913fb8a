import pytest
import torch

from kernel_routes.layers.linear.ranks import rank_share
from support.tensors import assert_same_bits

collectives = []


@torch.library.custom_op("test_rank_share::summed", mutates_args=())
def summed(x: torch.Tensor) -> torch.Tensor:
    collectives.append(x)
    return 2 * x


summed.register_fake(torch.empty_like)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_compiled_rank_joins_the_collective_whose_result_it_leaves_out(rank):
    collectives.clear()
    x = torch.tensor([1.0, torch.inf])
    share = torch.compile(lambda x: rank_share(summed(x), rank), fullgraph=True)(x)
    assert len(collectives) == 1
    assert_same_bits(share, torch.zeros(2) if rank else 2 * x)
