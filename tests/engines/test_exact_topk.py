"""Each engine's own QSA selection, in decode and in prefill."""

import pytest

from engine_harness.layers.qsa.model import LENGTHS, inputs
from support.topk import by_sorting


@pytest.mark.parametrize("k", [512, 2048])
def test_the_call_sites_reach_the_op(layers, k):
    queries, keys = inputs()
    scores = (queries.double() @ keys.double().T).relu().sum(1)
    expected = by_sorting(scores, LENGTHS, k)
    outputs, report = layers.call("run_topk", "exact-topk", k)
    assert [out.tolist() for out in outputs] == [expected.tolist()] * 2
    assert report["exact-topk"]["calls"] == {"1 QSA indexers": 2}
