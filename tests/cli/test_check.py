import json
import re
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from safetensors.torch import save_file

from kernel_routes.cli import main
from kernel_routes.routes.packed_experts import check as packed_experts
from kernel_routes.routes.packed_linear import check as packed_linear
from kernel_routes.validate.checkpoint import open_checkpoint
from support.experts import weights_for
from support.tensors import gaussian

SHARDS = [f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]
INDEX = "model.safetensors.index.json"


@pytest.fixture
def sharded(tmp_path):
    save_file({"a.weight": gaussian(64, 256), "norm.weight": gaussian(64)}, tmp_path / SHARDS[0])
    save_file({"b.weight": gaussian(32, 4, 4), "steps": torch.arange(3)}, tmp_path / SHARDS[1])
    weight_map = {"a.weight": SHARDS[0], "norm.weight": SHARDS[0], "b.weight": SHARDS[1]}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    return tmp_path


def figures_of(capsys, model):
    assert main(["check", str(model), "--json"]) == 0
    output = capsys.readouterr()
    assert "100%" in output.err
    results = json.loads(output.out)["results"]
    return {name: value for result in results for name, value in result["figures"].items()}


@pytest.mark.full
def test_smollm2_comes_back_in_at_most_12_2_bits(smollm2, capsys):
    figures = figures_of(capsys, smollm2)
    assert figures["skipped"] == 0
    assert 12 < figures["bits_per_weight"] <= 12.2
    assert 0 < figures["fp13_changed"] < 0.001 * 135e6
    assert 0 < figures["fp13_largest_error"] <= 4.5e-7


def test_of_quantized_deepseek_v4_the_auxiliary_weights_are_checked(tmp_path, capsys):
    changed, refused = torch.ones(2, 16, 64, dtype=torch.bfloat16)
    changed[0, :3], refused[0, 0] = 7 * 2**-24, float("inf")
    tensors = {
        "layers.2.attn.compressor.wkv.weight": changed.clone(),
        "layers.2.attn.indexer.weights_proj.weight": refused.clone(),
        "layers.2.attn.wq_a.weight": changed.to(torch.float8_e4m3fn),
        "embed.weight": changed.clone(),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    config = {"model_type": "deepseek_v4", "quantization_config": {"quant_method": "fp8"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    figures = figures_of(capsys, tmp_path)
    assert (figures["fp13_changed"], figures["fp13_refused"]) == (3, 1)
    assert figures["fp13_largest_error"] == 7 * 2**-24


def test_a_sharded_folder(sharded, capsys):
    figures = figures_of(capsys, sharded)
    assert (figures["tensors"], figures["skipped"]) == (3, 1)


@pytest.mark.parametrize("is_stacked", [False, True])
def test_experts_are_checked_one_matrix_at_a_time(tmp_path, monkeypatch, is_stacked):
    w13, w2 = weights_for(6, 64, 32)
    stacks = {"gate_up_proj": w13, "down_proj": w2}
    if not is_stacked:
        stacks = {"gate_proj": w13[:, :32], "up_proj": w13[:, 32:], "down_proj": w2}
        stacks = {f"{i}.{n}.weight": w[i].clone() for n, w in stacks.items() for i in range(6)}
    tensors = {f"layers.0.mlp.experts.{name}": tensor for name, tensor in stacks.items()}
    save_file(tensors | {"a.weight": gaussian(64, 256)}, tmp_path / "model.safetensors")
    checkpoint, cpu = open_checkpoint(str(tmp_path)), torch.device("cpu")
    assert next(packed_linear.check_checkpoint(checkpoint, cpu)).figures["tensors"] == 1
    round_trip, *gemms = packed_experts.check_checkpoint(checkpoint, cpu)
    assert round_trip.figures["matrices"] == (12 if is_stacked else 18)
    assert [finding.passed for finding in (round_trip, *gemms)] == [True] * 4
    monkeypatch.setattr(packed_experts, "unpack", lambda packed: torch.ones(packed.shape))
    assert not next(packed_experts.check_checkpoint(checkpoint, cpu)).passed


def test_a_broken_contract_exits_1(sharded, capsys, monkeypatch):
    real = packed_linear.unpack
    monkeypatch.setattr(packed_linear, "unpack", lambda packed: real(packed).flip(1))
    assert main(["check", str(sharded)]) == 1
    assert "differing: a.weight" in capsys.readouterr().out


def remove(folder, *names):
    for name in names:
        (folder / name).unlink()


def replace_with(folder, tensor):
    remove(folder, INDEX, *SHARDS)
    save_file({"a.weight": tensor}, folder / "model.safetensors")


DAMAGE = [
    (lambda f: remove(f, SHARDS[1]), f"{SHARDS[1]} is missing"),
    (lambda f: remove(f, SHARDS[1], INDEX), f"{SHARDS[1]} is missing"),
    (lambda f: remove(f, INDEX, *SHARDS), "no .safetensors file"),
    (lambda f: (f / SHARDS[0]).write_bytes((f / SHARDS[0]).read_bytes()[:-9]), "is truncated"),
    (lambda f: (f / SHARDS[0]).write_bytes(b""), "is truncated"),
    (lambda f: (f / SHARDS[0]).write_text("version https://git-lfs.github.com/spec/v1"), "LFS"),
    (lambda f: (f / INDEX).write_text('{"weight_'), "is truncated or not JSON"),
    (
        lambda f: (f / "config.json").write_text(
            '{"quantization_config": {"quant_method": "awq"}}'
        ),
        "quantized (awq)",
    ),
    (lambda f: replace_with(f, torch.zeros(4, 4).to(torch.float8_e4m3fn)), "quantized: a.weight"),
    (lambda f: replace_with(f, torch.zeros(4, 4).half()), "holds F16 tensors"),
    (lambda f: replace_with(f, gaussian(4)), "no BF16 matrix"),
    (lambda f: save_file({"c.weight": gaussian(4, 4)}, f / SHARDS[1]), "b.weight is missing"),
]


@pytest.mark.parametrize(("damage", "message"), DAMAGE)
def test_a_bad_checkpoint_gets_its_cause(sharded, damage, message, capsys):
    damage(sharded)
    assert main(["check", str(sharded)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "message"),
    [("./absent/model", "no such folder"), ("~nobody-here/x", "no such folder"), ("", "is empty")],
)
def test_a_missing_folder_is_not_looked_up_on_the_hub(model, message, capsys):
    assert main(["check", model]) == 2
    assert message in capsys.readouterr().err


def test_an_archivers_hidden_files_are_ignored(tmp_path):
    save_file({"a.weight": gaussian(16, 64)}, tmp_path / "model.safetensors")
    (tmp_path / "._model.safetensors").write_bytes(b"\0\5\26\7")
    assert list(open_checkpoint(str(tmp_path)).files) == [tmp_path / "model.safetensors"]


def peak_bytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def test_a_stack_takes_no_more_memory_than_a_matrix(tmp_path):
    stack = gaussian(8, 1024, 2048)
    save_file({"a.weight": gaussian(16, 64), "stack": stack}, tmp_path / "model.safetensors")
    checkpoint = open_checkpoint(str(tmp_path))
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = peak_bytes()
    assert next(packed_linear.check_checkpoint(checkpoint, torch.device("cpu"))).passed
    assert peak_bytes() - before < 6 * stack.nbytes
