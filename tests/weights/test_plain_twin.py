"""A packed model and a plain twin go through the same seeded steps, and agree after each."""

import copy
import io
import random

import pytest

torch = pytest.importorskip("torch")

from safetensors.torch import load, save
from torch import nn

from kernel_routes.engines import hooks
from kernel_routes.layers.linear import layer as linear
from kernel_routes.transformers import pack_model
from kernel_routes.weights import activity
from support.packed_route import attach
from support.tensors import assert_same_bits, gaussian

SIZE, STEPS = 64, 60
NAMES = ("table", "first", "second", "head")


class Model(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.table = nn.Embedding(SIZE, SIZE)
        self.first, self.second, self.head = (nn.Linear(SIZE, SIZE, bias=False) for _ in range(3))
        for seed, layer in enumerate(self.children()):
            layer.weight = nn.Parameter(gaussian(SIZE, SIZE, seed=seed, device=device), False)
        self.table.weight = self.head.weight

    def forward(self, ids):
        """Each layer's weight as that layer uses it. GEMMs with the identity are exact."""
        identity = torch.eye(SIZE, dtype=torch.bfloat16, device=ids.device)
        gemms = [layer(identity).T for layer in (self.first, self.second, self.head)]
        return torch.stack([self.table(ids), *gemms])


class Twin:
    """A model, with the tensors that a user has kept from earlier steps."""

    def __init__(self, model, device):
        self.model, self.device = model, device
        self.aliases, self.parameters, self.copies = [], [], []

    def run(self, model=None):
        return (model or self.model)(torch.arange(SIZE, device=self.device))

    def kept(self):
        return [*(getattr(self.model, n).weight for n in NAMES), *self.aliases, *self.parameters]

    def weight(self, rng):
        return self.layer(rng).weight

    def layer(self, rng):
        return getattr(self.model, rng.choice(NAMES))

    def new(self, rng):
        return gaussian(SIZE, SIZE, seed=rng.randrange(1000), device=self.device)

    def saved(self, tensors):
        return load(save(tensors))


class Served(Twin):
    """The layers as an engine holds and steps them."""

    def __init__(self, model, device):
        super().__init__(model, device)
        self.routes = [attach(model.first, model.second), attach(model.head, tables=(model.table,))]

    def run(self, model=None):
        if model is not None:
            return super().run(model)
        for route in self.routes:
            route.store.refresh()
        identity = torch.eye(SIZE, dtype=torch.bfloat16, device=self.device)
        with activity.serving():
            rows = linear.find(self.model.table).look_up(torch.arange(SIZE, device=self.device))
            layers = self.model.first, self.model.second, self.model.head
            gemms = [linear.try_linear(layer, identity, None).T for layer in layers]
        return torch.stack([rows, *gemms])

    def saved(self, tensors):
        from kernel_routes.engines import saving

        for hook in saving.HOOKS:
            hooks.install(hook)
        return super().saved(tensors)


def rows(rng):
    start = rng.randrange(SIZE)
    return slice(start, rng.randrange(start, SIZE) + 1)


def read(twin, rng):
    return twin.weight(rng)[rows(rng)].T.float() + 1


def write_rows(twin, rng):
    part = rows(rng)
    twin.weight(rng).data[part].copy_(twin.new(rng)[part])


def write_shards(twin, rng):
    torch._foreach_copy_(list(twin.weight(rng).unsafe_chunk(2)), list(twin.new(rng).chunk(2)))


def write_as_out(twin, rng):
    torch.add(twin.new(rng), twin.weight(rng), out=twin.weight(rng))


def keep_alias(twin, rng):
    alias = rng.choice([lambda w: w.data, torch.detach, copy.copy, lambda w: w[:], lambda w: w.T])
    twin.aliases.append(alias(twin.weight(rng)))


def write_alias(twin, rng):
    if twin.aliases:
        rng.choice(twin.aliases).data[rows(rng)].neg_()


def drop_aliases(twin, rng):
    twin.aliases.clear()
    twin.parameters.clear()


def assign_data(twin, rng):
    weight, new = twin.weight(rng), twin.new(rng)
    twin.aliases += rng.choice([[weight.data], [weight.data, new], []])
    weight.data = new


def assign_kept_data(twin, rng):
    weight = twin.weight(rng)
    whole = [alias for alias in twin.aliases if alias.is_contiguous()]
    if whole:
        weight.data = rng.choice(whole)


def set_storage(twin, rng):
    twin.weight(rng).set_(twin.new(rng))


def assign_parameter(twin, rng):
    layer = twin.layer(rng)
    twin.parameters.append(layer.weight)
    layer.weight = nn.Parameter(twin.new(rng), False)


def assign_kept_parameter(twin, rng):
    if twin.parameters:
        twin.layer(rng).weight = rng.choice(twin.parameters)


def swap_tensors(twin, rng):
    layer, new = twin.layer(rng), nn.Parameter(twin.new(rng), False)
    if not twin.aliases:  # Torch refuses a tensor that has views.
        torch.utils.swap_tensors(layer.weight, new)
        twin.parameters.append(new)


def tie(twin, rng):
    twin.model.table.weight = twin.model.head.weight


def load_state_dict(twin, rng):
    new = {f"{name}.weight": twin.new(rng) for name in NAMES}
    twin.model.load_state_dict(new, assign=rng.random() < 0.5)


def functional_call(twin, rng):
    given = {"first.weight": twin.new(rng)}
    return torch.func.functional_call(twin.model, given, torch.arange(SIZE, device=twin.device))


def deep_copy(twin, rng):
    twin.copies[1:] = [copy.deepcopy(twin.model)]


def write_copy(twin, rng):
    for model in twin.copies:
        getattr(model, rng.choice(NAMES)).weight.copy_(twin.new(rng))


def save_model(twin, rng):
    file = io.BytesIO()
    torch.save(twin.model, file)
    assert b"kernel_routes." not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    is_tied = twin.model.table.weight is twin.model.head.weight
    assert (loaded.table.weight is loaded.head.weight) == is_tied
    return twin.run(loaded)


def save_safetensors(twin, rng):
    return twin.saved({"weight": twin.weight(rng).detach()})["weight"]


ACTIONS = [
    *(read, write_rows, write_shards, write_as_out, keep_alias, write_alias, drop_aliases),
    *(assign_data, assign_kept_data, set_storage, assign_parameter, assign_kept_parameter),
    *(swap_tensors, tie, load_state_dict, functional_call, deep_copy, write_copy),
    *(save_model, save_safetensors),
]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("is_served", [False, True], ids=["pack_model", "engine"])
def test_they_agree_after_every_step(is_served, seed, device):
    plain = Twin(Model(device), device)
    packed = Served(Model(device), device) if is_served else Twin(pack_model(Model(device)), device)
    steps = random.Random(seed)
    for _ in range(STEPS):
        action, action_seed = steps.choice(ACTIONS), steps.random()
        print(action.__name__)
        with torch.no_grad():
            try:
                found = action(packed, random.Random(action_seed))
            except RuntimeError as error:
                # Torch lets no ordinary tensor take a freed one as its data. Nothing has changed.
                if action is not assign_kept_data or "incompatible tensor type" not in str(error):
                    raise
            else:
                expected = action(plain, random.Random(action_seed))
                if expected is not None:
                    assert_same_bits(found, expected)
            for ours, theirs in zip(packed.kept(), plain.kept(), strict=True):
                assert_same_bits(ours.clone(), theirs.detach())
            for ours, theirs in zip(packed.copies, plain.copies, strict=True):
                assert_same_bits(packed.run(ours), plain.run(theirs))
            if steps.random() < 0.7:  # Several changes may also come between two steps.
                assert_same_bits(packed.run(), plain.run())
