import pytest

pytestmark = pytest.mark.gpu


def test_outputs_survive_sleep_and_wake(engine, start, tiny):
    if engine == "vllm":
        options = {"enable_sleep_mode": True}
    else:
        options = {"enable_memory_saver": True, "enable_weights_cpu_backup": True}
    with start(tiny, "packed-linear", skip_tokenizer_init=True, **options) as server:

        def run():
            return server.call("log_probabilities", [[5, 17, 230]], 6)

        expected = run()
        server.call("sleep_and_wake", 1)
        assert run() == expected
        server.call("sleep_and_wake", 2)  # vLLM discards the weights.
        server.call("update_from_disk", str(tiny))
        assert run() == expected
        (report,) = server.call("reports")
        assert min(report["routes"]["packed-linear"]["calls"].values()) > 0
