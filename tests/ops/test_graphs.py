import threading

import pytest
import torch

from kernel_routes.ops import pack, packed_linear, plain_linear, repack
from support.graphs import capture
from support.tensors import (
    assert_same_bits,
    exact_linear,
    gaussian,
    relative_error,
    weight_with_escapes,
)

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("tokens", [1, 16, 32])
def test_64_changing_inputs_through_a_chain_of_dependent_launches(tokens):
    weights = [weight_with_escapes(2048, 2048, seed, "cuda") for seed in range(3)]
    packed, x = [pack(weight) for weight in weights], gaussian(tokens, 2048, device="cuda")
    replay = capture(
        lambda: packed_linear(packed_linear(packed_linear(x, packed[0]), packed[1]), packed[2])
    )
    for seed in range(64):
        expected = x.copy_(gaussian(tokens, 2048, seed=seed))
        out = replay()
        for weight in weights:
            torch.cuda.synchronize()
            exact, expected = exact_linear(expected, weight), plain_linear(expected, weight)
            assert relative_error(expected, exact) < 2**-8
        assert_same_bits(out, expected)


def test_a_graph_captured_on_old_weights_serves_each_update():
    weight = torch.empty(1024, 2048, device="cuda").uniform_(-1e-3, 1e-3).bfloat16()
    packed, x = pack(weight, keep_original=True), gaussian(4, 2048, device="cuda")
    replay = capture(lambda: packed_linear(x, packed))
    for seed, (zero_rows, fits) in enumerate([(0, True), (4, True), (512, False), (0, True)]):
        new = gaussian(1024, 2048, scale=0.02 * 30**seed, seed=seed, device="cuda")
        new[:zero_rows] = 0
        assert repack(packed, new) == fits
        assert_same_bits(replay(), packed_linear(x, pack(new)))


def test_a_new_thread_can_launch():
    packed, x = pack(gaussian(64, 256, device="cuda")), gaussian(2, 256, device="cuda")
    results = []
    thread = threading.Thread(target=lambda: results.append(packed_linear(x, packed)))
    thread.start()
    thread.join()
    assert_same_bits(results[0], packed_linear(x, packed))
