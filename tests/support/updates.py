"""Kinds of weights that have far more escapes than trained ones. Each edits a matrix in place."""

import torch


def _chance(shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def _scattered_zeros(weight):
    weight[(_chance(weight.shape) < 0.001).to(weight.device)] = 0


def _zero_rows(weight):
    weight[::33] = 0


def _row_scales(weight):
    weight *= 100 ** -_chance((len(weight), 1)).to(weight)


def _outlier_channels(weight):
    weight[:, ::100] *= 100


def _from_int8(weight):
    step = weight.abs().amax(1, keepdim=True) / 127
    weight.copy_((weight / step).round() * step)


def _pruned_2_of_4(weight):
    fours = weight.view(-1, 4)
    fours.scatter_(1, fours.abs().argsort(stable=True)[:, :2], 0)


EDITS = {
    "scattered zeros": _scattered_zeros,
    "zero rows": _zero_rows,
    "row scales": _row_scales,
    "outlier channels": _outlier_channels,
    "from INT8": _from_int8,
    "pruned 2:4": _pruned_2_of_4,
}


def edited(weight, kind):
    EDITS[kind](weight := weight.clone())
    return weight
