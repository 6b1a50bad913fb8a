"""Equal bits through every path of a weight update, and with truncated sampling."""

import json

import pytest
import torch

from engine_harness import checkpoints
from kernel_routes.transformers import patch, server_weights, token_logprobs
from support.tensors import assert_same_bits

pytest.importorskip("transformers")

from support.on_policy import SIZES, assert_matches, load, perturb, prompts_of, write_tensors
from support.trainers import with_lora

_PATHS = {"vllm": ("disk", "tensors", "model"), "sglang": ("disk", "tensors", "bucket")}


@pytest.mark.full
@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_a_write_from_the_workers_own_process_clears_the_prefix(serve, place, tmp_path):
    folder, prompts = checkpoints.write_qwen(tmp_path / "0", SIZES["qwen3"], 0), prompts_of(41)
    model = patch(load(folder, place))
    with serve(folder, variables={"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}) as server:
        assert_matches(server, model, prompts, 2)
        for by_loader in (True, False):
            for part in ("input_layernorm", "mlp.down_proj"):  # One is plain, and one is freed.
                assert server.call("cached_tokens", *prompts) >= 32
                name = f"model.layers.0.{part}.weight"
                weight = model.get_parameter(name).data.mul_(1.25)
                written = write_tensors(tmp_path / "1", model, {name: weight})
                server.call("write_in_process", written, by_loader=by_loader)
                assert_matches(server, model, prompts, 2)


@pytest.fixture(scope="class")
def folder(tmp_path_factory):
    folder = checkpoints.write_qwen(tmp_path_factory.mktemp("moe"), SIZES["qwen3_moe"], 0)
    sampling = {"do_sample": True, "repetition_penalty": 1.05, "temperature": 0.7, "top_p": 0.8}
    (folder / "generation_config.json").write_text(json.dumps(sampling))
    return folder


@pytest.fixture(scope="class")
def server(serve, folder):
    with serve(folder, 2, whole_experts=True) as server:
        yield server


class TestOneServer:
    """It has two ranks. No test clears its prefix cache."""

    PROMPTS = prompts_of(41)

    @pytest.fixture
    def model(self, server, folder, engine, place):
        """The server's weights. Its prefix cache then holds the prompt."""
        server.call("update_from_disk", str(folder))
        server.call("sample", self.PROMPTS, 1)
        return patch(load(folder, place), engine)

    def test_no_default_of_the_model_changes_the_reported_scores(self, server, engine):
        # SGLang reports them before top-p.
        assert server.call("chat_defaults") == ({} if engine == "vllm" else {"top_p": 0.8})

    def test_top_k_and_top_p(self, server, model, engine):
        prompts = [self.PROMPTS[0][:length] for length in (3, 5)]
        for sampling in ({"top_k": 20}, {"top_p": 0.8}, {"top_k": 50, "top_p": 0.6}):
            batch, _ = assert_matches(server, model, prompts, 3, 0.7, **sampling)
            whole = token_logprobs(model, batch.input_ids, batch.attention_mask, 0.7)
            assert batch.differing(whole) == (6 if engine == "vllm" else 0)

    def test_lora_on_every_layer_and_expert(self, server, model, tmp_path):
        pytest.importorskip("peft")
        adapted = with_lora(model, target_parameters=["experts.gate_up_proj", "experts.down_proj"])
        server.call(
            "push", write_tensors(tmp_path, model, dict(server_weights(adapted))), "tensors"
        )
        assert_matches(server, adapted, [self.PROMPTS[0][:8]], 3)

    def test_a_state_dict_changes_the_experts_by_every_path(self, server, model, engine, tmp_path):
        for path in _PATHS[engine]:
            perturb(model)
            server.call("push", write_tensors(tmp_path / path, model), path)
            assert_matches(server, model, [self.PROMPTS[0][:8]], 3)

    def test_the_old_prefix_is_never_served(self, server, model, engine, tmp_path):
        for path in (*_PATHS[engine], "direct", *(["unseen"] if engine == "vllm" else [])):
            assert server.call("cached_tokens", *self.PROMPTS) >= 32
            norm = "model.layers.0.input_layernorm.weight"
            model.get_parameter(norm).data.mul_(1.25)
            tensors = None if path == "disk" else {norm: model.get_parameter(norm).detach()}
            server.call("push", write_tensors(tmp_path / path, model, tensors), path)
            assert_matches(server, model, self.PROMPTS, 2)

    def test_a_running_request_goes_on_with_the_new_weights_alone(
        self, server, model, folder, engine, gpu, tmp_path
    ):
        if gpu and engine == "sglang":
            pytest.skip("on a GPU, the request ends before the pause arrives")
        old = patch(load(folder, model.device), engine)
        perturb(model)
        (prompt,) = self.PROMPTS
        steps = server.call("sample_across_update", prompt, 40, write_tensors(tmp_path, model))
        tokens, served = zip(*steps, strict=True)
        ids = torch.tensor([[*prompt, *tokens]], device=model.device)
        with torch.no_grad():
            before, after = (token_logprobs(m, ids)[0, len(prompt) - 1 :] for m in (old, model))
        update = int((before.cpu() == torch.tensor(served)).cumprod(0).sum())
        assert 0 < update < len(tokens) == 40
        assert_same_bits(torch.tensor(served[update:]), after[update:].cpu())
        assert_matches(server, model, self.PROMPTS, 2)

    def test_a_tensor_that_no_weight_takes_fails_the_update(self, server, model, engine, tmp_path):
        row = model.model.norm.weight.detach()
        strays = {
            "model.layers.0.mlp.experts.8.up_proj.weight": row.expand(128, -1),
            "model.layers.2.input_layernorm.weight": row,
            "model.layers.0.self_attn.o_proj.bias": row,
            "model.layers.0.self_attn.q_proj.base_layer.weight": row.expand(512, -1),
            "model.layers.1.self_attn.k_norm.weight": row,  # Of another shape.
        }
        strays = {name: tensor.contiguous() for name, tensor in strays.items()}
        for path in (*_PATHS[engine], "direct"):
            tensors = strays if path == "direct" else model.state_dict() | strays
            error = server.call("error_of", "push", write_tensors(tmp_path, model, tensors), path)
            assert [name for name in strays if name not in error] == [], (path, error)
            assert_matches(server, model, self.PROMPTS, 2)
        # As an adapter's wrapper renames them, so that their weights get nothing.
        renamed = {
            k.replace("q_proj", "q_proj.base_layer"): t for k, t in model.state_dict().items()
        }
        error = server.call("error_of", "push", write_tensors(tmp_path, model, renamed), "disk")
        assert "layers.1.self_attn.q_proj.base_layer.weight" in error
        assert len(server.call("sample", self.PROMPTS, 1)) == 1
        perturb(model)
        server.call("push", write_tensors(tmp_path, model), "tensors")
        assert_matches(server, model, self.PROMPTS, 2)
