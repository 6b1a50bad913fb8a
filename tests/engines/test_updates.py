"""Updates that need more patches than were reserved: at TP 2 on the CPU, through graphs on a GPU.

Each layer of `odd` has one kind of such weights. The model is tied, and `dense` loads in any order.
"""

import contextlib
import time
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine_harness import checkpoints
from engine_harness.agreement import as_integers
from support.tensors import assert_same_bits
from support.updates import EDITS

PROMPTS = [[5, 17, 230, 9, 41], list(range(500, 560))]
UPDATES = ["update_from_disk", "update_in_session", "update_directly"]


def edit(name, tensor):
    if tensor.ndim == 2:
        is_layer = name.startswith("model.layers")
        list(EDITS.values())[int(name.split(".")[2]) if is_layer else 1](tensor)


@pytest.fixture(scope="session")
def files(tmp_path_factory, size):
    folder = tmp_path_factory.mktemp("kinds")
    size = size | checkpoints.QWEN3 | {"num_hidden_layers": len(EDITS), "tie_word_embeddings": True}
    dense = checkpoints.write_qwen(folder / "dense", size, 0)
    odd = checkpoints.write_qwen(folder / "odd", size, 1, edit=edit)
    shuffled = checkpoints.write_shuffled(folder / "shuffled", dense)
    return SimpleNamespace(dense=str(dense), odd=str(odd), shuffled=str(shuffled))


@pytest.fixture(scope="module")
def servers(engine, start, files, gpu, tmp_path_factory):
    ranks = 1 if gpu else 2
    starve = tmp_path_factory.mktemp("starve")
    options = {"skip_tokenizer_init": True}
    options["tensor_parallel_size" if engine == "vllm" else "tp_size"] = ranks
    transfer = {"weight_transfer_config": {"backend": "ipc"}} if engine == "vllm" else {}
    with contextlib.ExitStack() as stack:
        variables = {"HARNESS_STARVE": str(starve)}
        dense = start(files.shuffled, "packed-linear", variables, **options | transfer)
        stack.enter_context(dense)
        odd = stack.enter_context(start(files.odd, "packed-linear", **options))
        cold = SimpleNamespace(dense=run(dense), odd=run(odd))
        yield SimpleNamespace(dense=dense, odd=odd, cold=cold, starve=starve / str(ranks - 1))


def run(server):
    return as_integers([server.call("log_probabilities", [prompt], 2)[0] for prompt in PROMPTS])


def saved_bytes(server):
    found = [report["routes"]["packed-linear"] for report in server.call("reports")]
    assert [(route["kept"], route["declined"]) for route in found] == [({}, {})] * len(found)
    assert min(min(route["calls"].values()) for route in found) > 0
    return [-route["extra_bytes"] for route in found]


def test_a_tied_model_from_shuffled_files_is_freed_and_agrees_with_transformers(servers, files):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(files.dense, dtype=torch.float64)
    ((step,),) = servers.dense.call("log_probabilities", PROMPTS[1:], 1)
    expected = model(torch.tensor(PROMPTS[1:])).logits[0, -1].log_softmax(-1)
    assert max(abs(value - expected[token]) for token, value in step.items()) < 2**-4
    nbytes = 2 * sum(parameter.numel() for parameter in model.parameters())
    assert sum(saved_bytes(servers.dense)) > 0.23 * nbytes


@pytest.mark.parametrize("update", UPDATES)
def test_every_kind_of_weights_and_back_equals_a_cold_start(servers, files, update, engine):
    if (engine, update) == ("sglang", "update_directly"):
        pytest.skip("SGLang runs no outside code in its workers")
    before = saved_bytes(servers.dense)
    servers.dense.call(update, files.odd)
    assert run(servers.dense) == servers.cold.odd
    assert saved_bytes(servers.dense) == saved_bytes(servers.odd) != before
    servers.dense.call(update, files.dense)
    assert run(servers.dense) == servers.cold.dense != servers.cold.odd
    assert saved_bytes(servers.dense) == before


@pytest.mark.parametrize("update", UPDATES)
def test_no_memory_on_one_rank_fails_the_call_and_a_good_update_revives(
    servers, files, update, engine
):
    if (engine, update) == ("sglang", "update_directly"):
        pytest.skip("SGLang runs no outside code in its workers")
    server = servers.dense
    started = time.monotonic()
    servers.starve.touch()
    assert "no memory to update" in server.call("error_of", update, files.odd)
    assert time.monotonic() - started < 60
    for _ in range(2):
        assert "nothing is served" in server.call("error_of", "log_probabilities", PROMPTS[:1], 2)
    servers.starve.unlink()
    server.call(update, files.odd)
    assert run(server) == servers.cold.odd
    server.call(update, files.dense)


@pytest.mark.parametrize("attribute", ["data", "weight"])
def test_weights_that_are_swapped_out_and_back_give_the_old_answers(servers, attribute, engine):
    if engine == "sglang":
        pytest.skip("SGLang runs no outside code in its workers")
    before = run(servers.dense)
    freed = saved_bytes(servers.dense)
    servers.dense.call("call_workers", "swap_weights", attribute)
    assert run(servers.dense) != before
    servers.dense.call("call_workers", "swap_weights", attribute)
    assert (run(servers.dense), saved_bytes(servers.dense)) == (before, freed)


def test_the_engines_export_and_checksums_see_the_checkpoints_values(servers, files, tmp_path, gpu):
    servers.odd.call("update_from_disk", files.dense)
    assert run(servers.odd) == servers.cold.dense
    assert servers.odd.call("checksums") == servers.dense.call("checksums")
    servers.odd.call("update_from_disk", files.odd)
    assert servers.odd.call("checksums") != servers.dense.call("checksums")

    servers.dense.call("export", str(tmp_path))
    ranks = [load_file(path) for path in sorted(tmp_path.glob("*.safetensors"))]
    expected = load_file(f"{files.dense}/model.safetensors")
    (table,) = ranks[0].keys() & {"lm_head.weight", "model.embed_tokens.weight"}
    assert_same_bits(torch.cat([r[table] for r in ranks]), expected["model.embed_tokens.weight"])
    name = "model.layers.3.mlp.down_proj.weight"
    assert_same_bits(torch.cat([rank[name] for rank in ranks], 1), expected[name])
    assert saved_bytes(servers.dense)


@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
@pytest.mark.parametrize("engine", ["sglang"], indirect=True)
def test_a_state_dicts_fused_experts_are_loaded_under_any_route(start, family, tmp_path):
    transformers = pytest.importorskip("transformers")
    from engine_harness import moe_checkpoints

    old, new = (moe_checkpoints.write(tmp_path / str(seed), family, seed) for seed in (0, 1))
    model = transformers.AutoModelForCausalLM.from_pretrained(new, dtype=torch.bfloat16)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    with start(old, "packed-experts", skip_tokenizer_init=True) as server:
        before = run(server)
        server.call("update_in_session", str(tmp_path))
        pushed = run(server)
        server.call("update_from_disk", new)
        assert pushed == run(server) != before
