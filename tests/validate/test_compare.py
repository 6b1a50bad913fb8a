"""What each field of a comparison lets through."""

from math import inf, nan

import pytest

torch = pytest.importorskip("torch")

from kernel_routes.validate.trace.compare import require_match
from kernel_routes.validate.trace.outcomes import Fault
from kernel_routes.validate.trace.policy import Comparison, Policy

ANY_TIE = {"scores": "scores", "starts": "starts", "lengths": "lengths"}
UNORDERED = {**ANY_TIE, "ordered": False}


@pytest.mark.parametrize(
    ("rule", "actual", "expected", "cause"),
    [
        ({}, [1005], [1000], "mismatch"),
        ({}, [2**62 + 1], [2**62], "mismatch"),
        ({}, [True], [False], "mismatch"),
        ({}, 100.5, 100.0, None),
        ({}, 102.0, 100.0, "mismatch"),
        ({"atol": 0, "rtol": 0, "rms_tol": 0.1}, [0.5, 10.0], [0.0, 10.0], None),
        ({"atol": 0, "rtol": 0, "rms_tol": 0.1}, [0.8, 10.0], [0.0, 10.0], "mismatch"),
        ({"exact": True}, [-0.0], [0.0], "mismatch"),
        ({}, [-inf], [-inf], "non_finite"),
        ({"non_finite": True}, [-inf, nan, 1.0], [-inf, nan, 1.0], None),
        ({"non_finite": True}, [inf], [-inf], "non_finite"),
        ({"non_finite": True}, [0.0], [nan], "non_finite"),
        ({"non_finite": True, "rms_tol": 0.1}, [inf, 2.0], [inf, 1.0], "mismatch"),
        ({"ordered": False}, [2, 1], [1, 2], None),
        ({"ordered": False}, [2, 2], [1, 2], "mismatch"),
        # The row's scores are 9, 5, 5, 5, 1, and then a 5 past its length.
        (ANY_TIE, [[0, 3, 2, -1]], [[0, 1, 2, -1]], None),
        (ANY_TIE, [[3, 0, 2, -1]], [[0, 1, 2, -1]], "mismatch"),
        (UNORDERED, [[3, 0, 2, -1]], [[0, 1, 2, -1]], None),
        (UNORDERED, [[0, 1, 4, -1]], [[0, 1, 2, -1]], "mismatch"),
        (UNORDERED, [[0, 1, 1, -1]], [[0, 1, 2, -1]], "mismatch"),
        (UNORDERED, [[0, 1, 5, -1]], [[0, 1, 2, -1]], "mismatch"),
        (UNORDERED, [[0, 1, -1, 2]], [[0, 1, 2, -1]], "mismatch"),
    ],
)
def test_a_comparison(device, rule, actual, expected, cause):
    inputs = {"scores": [[99.0, 9, 5, 5, 5, 1, 5]], "starts": [1], "lengths": [5]}
    inputs = {name: torch.tensor(values, device=device) for name, values in inputs.items()}
    actual, expected = ({"y": torch.tensor(values, device=device)} for values in (actual, expected))
    found = None
    try:
        require_match(actual, expected, Policy({"y": Comparison(**rule)}, (), ()), inputs)
    except Fault as fault:
        found = fault.cause
    assert found == cause
