from engine_harness.step_timer import busy_times


def test_overlap_counts_once_and_idle_time_not_at_all():
    spans = [("gemm", 0, 10), ("norm", 2, 12), ("gemm", 11, 20), ("side", 13, 15), ("norm", 50, 53)]
    assert busy_times(spans) == {"gemm": 10 + 8 - 2, "norm": 2 + 3, "side": 2}
