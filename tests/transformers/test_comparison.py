import pytest

torch = pytest.importorskip("torch")

from kernel_routes.errors import RouteError
from kernel_routes.transformers import require_equal_bits

TRAINERS = -torch.arange(1.0, 21.0) / 8
SIGNS = torch.tensor([1.0, -1.0] * 10)


def test_equal_scores_pass_and_other_shapes_do_not():
    require_equal_bits(TRAINERS, TRAINERS.double())
    with pytest.raises(ValueError, match="The shapes differ"):
        require_equal_bits(TRAINERS, TRAINERS[:1])


@pytest.mark.parametrize(
    ("servers", "cause"),
    [
        (TRAINERS.nextafter(SIGNS * 9), "a log-softmax of its own"),
        (TRAINERS + 0.01 * SIGNS, "differ by rounding"),
        (TRAINERS + 0.01, "drew from fewer tokens"),
        (TRAINERS + 0.1 * SIGNS, "more than rounding"),
    ],
)
def test_a_difference_is_given_its_likely_cause(servers, cause):
    with pytest.raises(RouteError, match=f"20 of 20 .* {cause}"):
        require_equal_bits(TRAINERS, servers)


@pytest.mark.parametrize(
    ("ours", "theirs", "side"),
    [
        (-1, torch.nan, "in the server, but"),
        (-1, -9999, "in the server, but"),  # As vLLM's HTTP API reports NaN.
        (torch.nan, -1, "in the trainer, but"),
        (torch.nan, torch.nan, "on both sides"),
        (-torch.inf, -torch.inf, "on both sides"),
    ],
)
def test_a_score_that_is_no_number_is_traced_to_its_side(ours, theirs, side):
    trainers, servers = (torch.tensor([-2.0, each]) for each in (ours, theirs))
    with pytest.raises(RouteError, match=f"1 of 2 .* NaN or infinite {side}"):
        require_equal_bits(trainers, servers)
