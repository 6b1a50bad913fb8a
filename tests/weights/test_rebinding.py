"""Swapping, untying, copying and saving freed weights."""

import copy
import gc
import io

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file, load_model, save_file, save_model
from torch import nn

from engine_harness import checkpoints
from kernel_routes.errors import RouteError
from kernel_routes.layers.linear.layer import find, try_linear
from kernel_routes.ops import pack, packed_linear, plain_linear, unpack
from kernel_routes.transformers import pack_model
from kernel_routes.weights import activity
from kernel_routes.weights.freed_tensor import values_of
from support.packed_route import X, attach, layer_of, new_weight
from support.tensors import assert_same_bits, relative_error

IDS = torch.arange(5)[None] * 7


def served_weight(route, layer):
    """What a CUDA graph's replay would read in the next step."""
    route.store.refresh()
    return unpack(route.store.find(layer).stored).cpu()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    size = checkpoints.TINY | {"tie_word_embeddings": True}
    return checkpoints.write_qwen(tmp_path_factory.mktemp("tied"), size, seed=0)


def load(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    return model.requires_grad_(False)


def freed_names(model):
    return [name for name, weight in model.named_parameters() if values_of(weight)]


def assert_answers_alike(model, plain):
    assert relative_error(model(IDS).logits, plain(IDS).logits.double()) < 0.02


@pytest.mark.parametrize("owner", ["data", "weight"])
def test_a_weight_that_is_swapped_out_and_back_is_served_and_freed_as_before(owner, device):
    layer = layer_of(new_weight().to(device))
    route = attach(layer)
    before, address = route.report().extra_bytes, route.store.find(layer).stored.data.data_ptr()
    holder = layer.weight if owner == "data" else layer
    old = getattr(holder, owner)
    setattr(holder, owner, nn.Parameter(new_weight(1).to(device), False))
    assert_same_bits(served_weight(route, layer), new_weight(1))
    assert_same_bits(old.cpu(), new_weight())
    setattr(holder, owner, old)
    assert_same_bits(served_weight(route, layer), new_weight())
    assert route.report().extra_bytes == before
    assert route.store.find(layer).stored.data.data_ptr() == address


def test_a_tensor_that_its_giver_keeps_is_followed_through_any_write(device, caplog):
    layer, given = layer_of(new_weight().to(device)), new_weight(1).to(device)
    route = attach(layer)
    layer.weight.data = given
    assert_same_bits(served_weight(route, layer), new_weight(1))
    given.data.copy_(new_weight(2))  # Torch counts no write to `given`.
    assert_same_bits(served_weight(route, layer), new_weight(2))
    assert caplog.text.count("held twice") == 1
    del given
    assert_same_bits(served_weight(route, layer), new_weight(2))
    assert (route.report().kept, route.report().extra_bytes < 0) == ({}, True)


def test_a_layer_is_followed_into_another_table_of_parameters():
    layer = layer_of(new_weight())
    route = attach(layer)
    route.store.refresh()
    layer._parameters = {"weight": nn.Parameter(new_weight(1), False)}
    assert_same_bits(served_weight(route, layer), new_weight(1))


@pytest.mark.gpu
def test_a_graph_follows_a_swap_and_refuses_to_untie():
    head, table = layer_of(new_weight().cuda()), nn.Module()
    table.weight, x, ids = head.weight, X.cuda(), torch.arange(64, device="cuda")
    route, graph = attach(head, tables=(table,)), torch.cuda.CUDAGraph()
    try_linear(head, x, None), find(table).look_up(ids)
    with torch.cuda.graph(graph), activity.serving():
        gemm, rows = try_linear(head, x, None), find(table).look_up(ids)
    old = head.weight.data
    for data, seed in ((new_weight(1).cuda(), 1), (old, 0)):
        head.weight.data = data
        route.store.refresh()
        graph.replay()
        assert_same_bits(rows.cpu(), new_weight(seed))
        assert_same_bits(gemm, plain_linear(x, new_weight(seed).cuda()))
    table.weight = nn.Parameter(new_weight(2).cuda(), False)
    with pytest.raises(RouteError, match="untied"):
        route.store.refresh()


@pytest.mark.gpu
def test_a_users_graph_follows_a_write_after_pack_model():
    layer = nn.Linear(256, 64, bias=False, dtype=torch.bfloat16, device="cuda")
    x, graph = X.cuda(), torch.cuda.CUDAGraph()
    pack_model(layer)(x)
    with torch.cuda.graph(graph):
        gemm = layer(x)
    layer.weight.copy_(new_weight(1))
    graph.replay()
    assert_same_bits(gemm, plain_linear(x, new_weight(1).cuda()))
    with pytest.raises(RouteError, match="CUDA graph"):
        layer.weight.data_ptr()


def test_a_deep_copy_is_packed_and_has_weights_of_its_own(folder):
    model, plain = pack_model(load(folder)), load(folder)
    before, copied = model(IDS).logits, copy.deepcopy(model)
    new = {name: 2 * weight for name, weight in plain.state_dict().items()}
    copied.load_state_dict(new), plain.load_state_dict(new)
    assert_same_bits(copied(IDS).logits, pack_model(plain)(IDS).logits)
    assert_same_bits(model(IDS).logits, before)
    assert freed_names(copied) == freed_names(model)
    assert find(copied.lm_head).calls == 1


@pytest.mark.parametrize("is_stale", [False, True])
def test_a_copy_of_a_packed_weight_follows_its_own_original(is_stale, device):
    source = pack(new_weight().to(device), keep_original=True)
    if is_stale:
        source.original.copy_(new_weight(1))
    file = io.BytesIO()
    torch.save(source, file)
    for copied in (copy.deepcopy(source), torch.load(io.BytesIO(file.getvalue()))):
        assert_same_bits(unpack(copied), source.original)
        copied.original.copy_(new_weight(2))
        x = X.to(device)
        assert_same_bits(packed_linear(x, copied), plain_linear(x, new_weight(2).to(device)))


@pytest.mark.parametrize("name", ["lm_head", "model.embed_tokens"])
def test_untying_changes_only_the_layer_that_gets_the_new_weight(name, folder):
    model, plain = pack_model(load(folder)), load(folder)
    new = plain.lm_head.weight.flip(0)
    for each in (model, plain):
        each.get_submodule(name).weight = nn.Parameter(new.clone(), False)
    assert_answers_alike(model, plain)


def test_every_way_to_save_gives_the_plain_models_file_and_leaves_it_packed(folder, tmp_path):
    model, plain = pack_model(load(folder)), load(folder)
    for each, name in ((model, "packed"), (plain, "plain")):
        each.save_pretrained(tmp_path / name, max_shard_size="100KB")
        save_model(each, tmp_path / name / "whole.safetensors")
        save_file(each.model.layers.state_dict(), tmp_path / name / "layers.safetensors")
    for path in (tmp_path / "plain").iterdir():
        assert (tmp_path / "packed" / path.name).read_bytes() == path.read_bytes()
    assert load_file(tmp_path / "packed" / "layers.safetensors")
    load_model(model, tmp_path / "plain" / "whole.safetensors")
    torch.save(model, tmp_path / "model.pt")
    assert b"kernel_routes" not in (tmp_path / "model.pt").read_bytes()
    loaded = torch.load(tmp_path / "model.pt", weights_only=False)
    assert_same_bits(loaded(IDS).logits, plain(IDS).logits)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    layers = [model.get_submodule(name.removesuffix(".weight")) for name in freed_names(model)]
    assert [values_of(layer.weight).buffer is not None for layer in layers] == [True] * 8


CONVERSIONS = {
    "float": lambda model: model.float(),
    "grow": lambda model: model.resize_token_embeddings(600, mean_resizing=False),
    "shrink": lambda model: model.resize_token_embeddings(64),
}


@pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)
def test_a_converted_model_is_the_plain_one_and_stays_tied(convert, folder):
    model, plain = pack_model(load(folder)), load(folder)
    for each in (model, plain):
        torch.manual_seed(0)
        convert(each)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_bits(model.lm_head.weight.detach(), plain.lm_head.weight.detach())
    assert_answers_alike(model, plain)
    assert_answers_alike(pack_model(model.bfloat16()), plain.bfloat16())
    assert len(freed_names(model)) == 8


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict_may_swap_tensors(assign, monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    layer = layer_of(new_weight())
    route = attach(layer)
    route.store.refresh()
    layer.load_state_dict({"weight": new_weight(1)}, assign=assign)
    gc.collect()
    assert_same_bits(served_weight(route, layer), new_weight(1))


def test_a_weight_that_is_set_to_train_gets_its_gradient():
    plain = nn.Linear(256, 64, bias=False, dtype=torch.bfloat16)
    packed = pack_model(copy.deepcopy(plain)).requires_grad_(True)
    for layer in (packed, plain):
        layer(X).square().sum().backward()
    assert_same_bits(packed.weight.grad, plain.weight.grad)


def test_an_out_that_does_not_fit_is_refused_and_changes_nothing():
    layer = layer_of(new_weight())
    route = attach(layer)
    with pytest.warns(UserWarning, match="resized"), pytest.raises(RouteError, match="resize"):
        torch.neg(new_weight(1)[:5], out=layer.weight)
    assert_same_bits(served_weight(route, layer), new_weight())


def test_a_write_through_numpy_lands_or_is_refused():
    served, own = layer_of(new_weight()), nn.Linear(256, 64, bias=False, dtype=torch.bfloat16)
    route = attach(served)
    with pytest.raises(ValueError, match="read-only"):
        served.weight.view(torch.int16).numpy()[:] = 0
    assert_same_bits(served_weight(route, served), new_weight())
    pack_model(own).weight.view(torch.int16).numpy()[:] = 0
    assert not own(X).any()
