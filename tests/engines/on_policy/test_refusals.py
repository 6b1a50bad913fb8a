"""A server that no trainer could match must stop, and say why."""

import pytest

from engine_harness import checkpoints

pytest.importorskip("transformers")

from support.on_policy import SIZES, assert_stops

_AS_QWEN3 = {"architectures": ["Qwen3ForCausalLM"]}


@pytest.mark.full
def test_a_head_size_with_no_kernel_stops_the_server(serve, tmp_path):
    with serve(checkpoints.write_qwen(tmp_path, SIZES["qwen3"] | {"head_dim": 96}, 0)) as server:
        assert_stops(server, "its head size is 96")


@pytest.mark.full
def test_a_model_that_cannot_be_matched_stops_the_server(serve, tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    with serve(
        checkpoints.write_qwen(tmp_path, SIZES["qwen3"] | {"rope_parameters": rope}, 0)
    ) as server:
        assert_stops(server, "its RoPE type is dynamic")


@pytest.mark.full
@pytest.mark.parametrize(
    ("engine", "family", "setting", "layer"),
    [
        ("sglang", "llama", "mlp_bias", "mlp.gate_up_proj"),
        ("vllm", "qwen3", "attention_bias", "self_attn.o_proj"),
        ("vllm", "qwen3_moe", "attention_bias", "self_attn.o_proj"),
    ],
    indirect=["engine"],
)
def test_a_bias_that_the_engine_drops_stops_the_server(serve, family, setting, layer, tmp_path):
    with serve(checkpoints.write_qwen(tmp_path, SIZES[family] | {setting: True}, 0)) as server:
        assert_stops(server, f"model.layers.0.{layer}.bias is in Transformers' model only")


@pytest.mark.parametrize(
    ("engine", "changes", "reason"),
    [
        ("sglang", {"mlp_only_layers": [0]}, "layers.0.mlp is Experts(number=8, top_k=4, "),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [
                ("sglang", {"decoder_sparse_step": 2}, "in the engine, and dense in Transformers"),
                ("sglang", {"tie_word_embeddings": True}, "the head is untied in the engine"),
                ("vllm", {"num_experts": 0, "qk_norm": False} | checkpoints.QWEN3, "q_norm is in"),
                ("vllm", {"num_experts": 0, "model_type": "llama"} | _AS_QWEN3, "built a Qwen3For"),
            ]
        ),
    ],
    indirect=["engine"],
)
def test_a_model_that_the_engine_builds_otherwise_stops_the_server(
    serve, changes, reason, tmp_path
):
    folder = checkpoints.write_qwen(tmp_path, SIZES["qwen3_moe"] | changes, 0)
    with serve(folder, load_format="dummy") as server:
        assert_stops(server, reason)


@pytest.mark.full
@pytest.mark.parametrize("engine", ["sglang"], indirect=True)
def test_a_head_that_the_engine_would_never_call_stops_the_server(serve, tmp_path):
    folder = checkpoints.write_qwen(tmp_path, SIZES["gemma3"] | {"tie_word_embeddings": False}, 0)
    with serve(folder) as server:
        assert_stops(server, "the head is tied in the engine, and untied in Transformers")


@pytest.mark.full
@pytest.mark.parametrize("engine", ["sglang"], indirect=True)
def test_transformers_own_gemma_stops_the_server(serve, tmp_path):
    folder = checkpoints.write_qwen(tmp_path, SIZES["gemma3"], 0)
    with serve(folder, model_impl="transformers") as server:
        assert_stops(server, "HFCompatibleRMSNorm has a forward of its own")


@pytest.mark.full
@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_a_cache_that_outlives_updates_stops_the_server(serve, tmp_path):
    connector = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    connector["kv_connector_extra_config"] = {"shared_storage_path": str(tmp_path)}
    folder = checkpoints.write_qwen(tmp_path, SIZES["qwen3"], 0)
    with serve(folder, kv_transfer_config=connector) as server:
        assert_stops(server, "cannot match a server with a KV connector")


@pytest.mark.full
def test_experts_that_are_cut_across_ranks_stop_the_server(serve, engine, gpu, tmp_path):
    if gpu:
        pytest.skip("NCCL does not take two ranks on one GPU")
    with serve(checkpoints.write_qwen(tmp_path, SIZES["qwen3_moe"], 0), 2) as server:
        assert_stops(
            server, "add --enable-expert-parallel" if engine == "vllm" else "add --ep-size 2"
        )


@pytest.mark.full
@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_masked_tokens_stop_the_server(serve, tmp_path):
    with serve(checkpoints.write_qwen(tmp_path, SIZES["qwen3"], 0), masked_token_ids=[7]) as server:
        assert_stops(server, "cannot match a server with --masked-token-ids")
