"""TP, SP and CP in real processes. On a GPU the ranks share it, over Gloo."""

import pytest

from support.ranks import run_ranks


@pytest.mark.parametrize(
    ("size", "layouts"), [(1, 3), (2, 3), pytest.param(4, 5, marks=pytest.mark.full)]
)
def test_every_layout_gives_the_bits_of_one_rank(size, layouts, device, tmp_path):
    outputs = run_ranks("parallel_ranks", size, tmp_path, device)
    assert all(f"{layouts} layouts agree" in output for output in outputs), "\n".join(outputs)
