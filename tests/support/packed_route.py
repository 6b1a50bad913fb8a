"""packed-linear on plain torch layers."""

import contextlib
import logging

import torch

from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.formats.packed import PackedWeight
from kernel_routes.layers.linear.finding import LinearLayer
from kernel_routes.routes.packed_linear.model import PackedLinear
from kernel_routes.weights import loading
from support.tensors import gaussian

GIB = 2**30
X = gaussian(2, 256)


def layer_of(weight, kind=torch.nn.Parameter):
    module = torch.nn.Module()
    module.weight = kind(weight, requires_grad=False)
    return module


def blank_layer(shape=(64, 256), device="cpu", preallocates=True):
    layer = torch.nn.Module()

    def create():
        layer.weight = torch.nn.Parameter(torch.zeros(shape, dtype=torch.bfloat16), False)

    with loading.building(torch.device(device)), torch.device(device):
        loading.create_blank(create, layer, lambda weight: True)
    if preallocates:
        loading.preallocate(PackedWeight, "weight", layer.weight)
    return layer


def attach(*modules, kv_room=GIB, offloads=False, other_reader=None, tables=(), **settings):
    loaded = LoadedModel(
        None,
        False,
        offloads,
        kv_room,
        0,
        contextlib.nullcontext,
        logging.getLogger("test"),
        **settings,
    )
    layers = [
        LinearLayer(f"layers.{i}.proj", m, None, other_reader=other_reader, tables=tables)
        for i, m in enumerate(modules)
    ]
    route = PackedLinear(loaded, layers)
    route.store = loaded.store
    return route


def new_weight(seed=0):
    return gaussian(64, 256, scale=0.02, seed=seed)


WRITES = {
    "copy_": lambda layer, new: layer.weight.copy_(new),
    "data.copy_": lambda layer, new: layer.weight.data.copy_(new),
    "[:n].data.copy_": lambda layer, new: layer.weight[:9].data.copy_(new[:9]),
    "narrow.data": lambda layer, new: layer.weight.narrow(0, 0, 9).data.copy_(new[:9]),
    "state_dict.data": lambda layer, new: layer.state_dict()["weight"].data.copy_(new),
    "one value": lambda layer, new: layer.weight.data.view(-1)[5:6].fill_(1),
    "load_state_dict": lambda layer, new: layer.load_state_dict({"weight": new}),
    "data =": lambda layer, new: setattr(layer.weight, "data", new),
    "weight =": lambda layer, new: setattr(layer, "weight", torch.nn.Parameter(new, False)),
}
