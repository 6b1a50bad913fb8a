import pytest
import torch
from torch.nn.functional import linear, silu
from torch.nn.utils import prune

from kernel_routes.ops import DeterministicFFN, deterministic_ffn, library
from kernel_routes.ops.gated_silu import gated_silu, gated_silu_backward
from support.ffn import output_and_gradients, tensors_for
from support.tensors import assert_same_bits, gaussian, relative_error


def torch_ffn(x, gate, up, down):
    return linear(silu(linear(x, gate)) * linear(x, up), down)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_output_and_gradients_are_as_accurate_as_torch(dtype, device):
    tensors = tensors_for((2, 24), device, dtype)
    exact = output_and_gradients(torch_ffn, *(tensor.double() for tensor in tensors))
    ours, stock = (output_and_gradients(f, *tensors) for f in (deterministic_ffn, torch_ffn))
    for found, theirs, expected in zip(ours, stock, exact, strict=True):
        assert relative_error(found, expected) <= 1.1 * relative_error(theirs, expected)


def test_a_row_and_its_gradient_keep_their_bits_in_any_batch(device):
    gradient, x, *weights = tensors_for((70,), device)
    whole = output_and_gradients(deterministic_ffn, gradient, x, *weights)
    for rows in (slice(69, 70), slice(3, 20), slice(0, 0)):
        part = output_and_gradients(deterministic_ffn, gradient[rows], x[rows], *weights)
        for found, expected in zip(part[:2], whole, strict=False):
            assert_same_bits(found, expected[rows])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_activation_of_every_value_is_the_same_in_any_place(dtype, device):
    patterns = torch.arange(2**16).to(torch.int16).view(dtype)
    gate = patterns[patterns.isfinite()].to(device)
    ones = torch.ones_like(gate)
    whole = gated_silu_backward(gate, ones, ones)
    pieces = [gated_silu_backward(g, ones[: len(g)], ones[: len(g)]) for g in gate.split(15)]
    for found, expected in zip(zip(*pieces, strict=True), whole, strict=True):
        assert_same_bits(torch.cat(found), expected)
    if device == "cuda":  # So a trainer that keeps torch's activation matches too.
        assert_same_bits(gated_silu(gate, ones), silu(gate))


@pytest.mark.parametrize("tokens", [1, 128])
def test_the_forward_copies_nothing(tokens, device, monkeypatch):
    monkeypatch.setattr(library, "is_traced", lambda: device == "cpu")
    _, *tensors = tensors_for((tokens,), device)
    leaves = [tensor.requires_grad_() for tensor in tensors]
    deterministic_ffn(*leaves)
    with torch.profiler.profile() as profile:
        deterministic_ffn(*leaves)
    events = [e for e in profile.events() if e.device_type.name == device.upper()]
    if device == "cuda":
        assert {e.name for e in events} - {
            "decode_gemm",
            "sm90_gemm",
            "sm80_gemm",
            "reduce_partials",
        } == {"gated_silu"}
    else:  # The CPU path does copy, inside the ops.
        outside = {e.name for e in events if e.cpu_parent and e.cpu_parent.name == "_Ffn"}
        views = {"aten::reshape", "aten::view", "aten::detach"}
        assert outside - views == {"kernel_routes::linear", "kernel_routes::gated_silu"}


def test_the_module_loads_a_transformers_mlp():
    transformers = pytest.importorskip("transformers")
    config = transformers.Qwen3Config(hidden_size=64, intermediate_size=128)
    theirs = transformers.models.qwen3.modeling_qwen3.Qwen3MLP(config).bfloat16()
    ours, x = DeterministicFFN(64, 128), gaussian(2, 5, 64)
    ours.load_state_dict(theirs.state_dict())
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    with torch.no_grad():
        assert relative_error(ours(x), theirs.double()(x.double())) < 2**-7


def test_the_module_refuses_to_skip_an_adapter():
    class Adapted(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) + 1

    module = DeterministicFFN(64, 128)
    module.up_proj = Adapted(64, 128, bias=False, dtype=torch.bfloat16)
    with pytest.raises(TypeError, match="skip an adapter"):
        module(gaussian(2, 64))


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        lambda layer: layer.register_forward_hook(lambda _, __, out: 2 * out),
        lambda layer: layer.register_full_backward_hook(lambda *_: None),
    ],
)
def test_the_module_refuses_to_skip_a_hook(change):
    module = DeterministicFFN(64, 128)
    change(module.down_proj)
    with pytest.raises(TypeError, match="hooks on down_proj"):
        module(gaussian(2, 64))


def test_the_module_compiles_whole_and_follows_a_parametrization():
    module, x = DeterministicFFN(64, 128), gaussian(2, 64)
    assert_same_bits(torch.compile(module, backend="aot_eager", fullgraph=True)(x), module(x))
    gate, up, down = (weight.detach() for weight in module.parameters())
    torch.nn.utils.parametrize.register_parametrization(module.up_proj, "weight", torch.nn.ReLU())
    assert_same_bits(module(x), deterministic_ffn(x, gate, up.relu(), down))


@pytest.fixture
def mesh(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    yield torch.distributed.init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


def test_fsdp_takes_the_whole_module_and_a_sharded_projection_is_refused(mesh):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    (whole, each, planned), x = (DeterministicFFN(64, 128) for _ in "abc"), gaussian(2, 64)
    expected = whole(x)
    assert_same_bits(fully_shard(whole, mesh=mesh)(x), expected)
    fully_shard(each.up_proj, mesh=mesh)
    parallelize_module(planned, mesh, {"up_proj": ColwiseParallel()})
    for module in (each, planned):
        with pytest.raises(TypeError, match="up_proj's weight is a DTensor"):
            module(x)


def test_compiled_or_under_autocast_it_gives_the_same_bits(device):
    gradient, *tensors = tensors_for((5,), device)
    expected = output_and_gradients(deterministic_ffn, gradient, *tensors)
    compiled = torch.compile(deterministic_ffn, backend="aot_eager", fullgraph=True)
    for pair in zip(output_and_gradients(compiled, gradient, *tensors), expected, strict=True):
        assert_same_bits(*pair)
    with torch.autocast(device, torch.bfloat16):
        found = output_and_gradients(deterministic_ffn, gradient, *(t.float() for t in tensors))
    assert [tensor.dtype for tensor in found] == [torch.bfloat16] + [torch.float32] * 4
    for ours, wanted in zip(found, expected, strict=True):
        assert_same_bits(ours.bfloat16(), wanted)


def test_bad_arguments_are_named():
    _, x, gate, up, down = tensors_for((2,), "cpu")
    with pytest.raises(ValueError, match=r"down \[H, I\]"):
        deterministic_ffn(x, gate, up, down.T)
    with pytest.raises(ValueError, match="tp_group"):
        deterministic_ffn(x, gate, up, down, sequence_parallel=True)
    with pytest.raises(TypeError, match="float16"):
        deterministic_ffn(x, gate, up.half(), down)
