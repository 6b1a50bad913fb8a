import pytest

from engine_harness import checkpoints
from engine_harness.agreement import as_integers
from support.updates import EDITS

pytestmark = pytest.mark.gpu
CYCLES = 20


def prune(name, tensor):
    if tensor.ndim == 2:
        EDITS["pruned 2:4"](tensor)


def run(server):
    return as_integers(server.call("log_probabilities", [[5, 17, 230]], 6))


@pytest.mark.parametrize("has_backup", [False, True], ids=["discarded", "backed up"])
def test_cycles_of_sleep_wake_and_update_equal_cold_starts(
    engine, start, size, has_backup, tmp_path
):
    size = size | checkpoints.QWEN3
    folders = [checkpoints.write_qwen(tmp_path / "dense", size, 0)]
    folders.append(checkpoints.write_qwen(tmp_path / "pruned", size, 1, edit=prune))
    options = {"enable_memory_saver": True, "enable_weights_cpu_backup": has_backup}
    if engine == "vllm":  # It asserts that the GPU is emptier asleep, whatever else runs there.
        options = {"enable_sleep_mode": True, "kv_cache_memory_bytes": 2 << 30}
    with (
        start(folders[0], "packed-linear", skip_tokenizer_init=True, **options) as server,
        start(folders[1], "packed-linear", skip_tokenizer_init=True) as other,
    ):
        cold = [run(server), run(other)]
        held = []
        assert cold[0] != cold[1]
        for cycle in range(1, CYCLES + 1):
            server.call("sleep_and_wake", 1 if has_backup else 2)
            assert (run(server) == cold[1 - cycle % 2]) == has_backup
            update = "update_from_disk" if cycle % 4 < 2 else "update_in_session"
            server.call(update, str(folders[cycle % 2]))
            assert run(server) == cold[cycle % 2]
            (report,) = server.call("reports")
            held.append(report["gpu_bytes"])
        assert max(held[4:]) <= max(held[:4])
        found = report["routes"]["packed-linear"]
        assert (found["kept"], found["extra_bytes"] < 0) == ({}, True)
        assert min(found["calls"].values()) > 0
