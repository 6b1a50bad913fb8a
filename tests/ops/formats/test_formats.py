"""What holds for every registered format, and for one that a test adds from outside."""

import dataclasses
import logging
import math
import pickle

import pytest
import torch

from kernel_routes import ops
from kernel_routes.formats import stored, tiling
from kernel_routes.ops import packing
from kernel_routes.weights.entry import FreedEntry
from kernel_routes.weights.store import WeightStore
from support.tensors import assert_same_bits, gaussian, weight_with_escapes

TOY_READER = """
#include "ptx.cuh"
#include "stored.cuh"
namespace kernel_routes {
template <class Element>
struct HighByteReader {
  static constexpr bool kConstant = true;
  static constexpr int kSlotBytes = 2 * kLanes * sizeof(Words);
  struct Tile { Words halves[2]; };
  const Words* next;
  StoredHeader header;

  HighByteReader() = default;
  __device__ HighByteReader(const StoredMatrix& weight, int row_tile, Range tiles)
      : next(weight.tiles() + 2 * (weight.tile_at(row_tile, tiles.begin) * kLanes + lane_id())),
        header(*weight.header) {}
  __device__ bool is_usable() const { return header.is_usable(); }
  __device__ void fetch_patches(char*, int) {}
  __device__ void fetch(char* slot) {
    for (int i = 0; i < 2; ++i) ptx::copy_async((Words*)slot + 2 * lane_id() + i, next + i);
    next += 2 * kLanes;
  }
  __device__ Tile read(const char* slot, int) const { return ((const Tile*)slot)[lane_id()]; }
  __device__ Words decode(const Tile& tile, int step) const {
    Words out;
    for (int i = 0; i < 4; ++i)
      out[i] = __byte_perm(tile.halves[step / 2][step % 2 * 2 + i / 2], 0, i % 2 ? 0x3424 : 0x1404);
    return out;
  }
};
}
"""


class HighBytes(stored.StoredWeight):
    """For BF16 values whose low byte is zero."""

    format_number, is_lossless, source_dtypes = 77, True, (torch.bfloat16,)
    reader, reader_source = "HighByteReader", TOY_READER

    @staticmethod
    def least_nbytes(*shape):
        return stored.HEADER_BYTES + 1024 * math.prod(tiling.tile_counts(*shape))

    @staticmethod
    def survey(weight):
        unfit = stored.UnfitWeightError("a low byte is set")
        has_low_bytes = (weight.view(torch.int16) & 255).any()
        return stored.Survey(
            HighBytes.least_nbytes(*weight.shape), unfit if has_low_bytes else None
        )

    def tiles(self):
        return self.data[stored.HEADER_BYTES :].view(-1, 32, 32)

    def encode(self, weight, found):
        for band, tiles in tiling.bands(self.shape, self.device):
            self.tiles()[tiles] = tiling.split_bytes(tiling.to_lanes(weight[band], 0))[0]

    def decode(self, tiles, base):
        lanes = self.tiles()[tiles].short() << 8
        return tiling.from_lanes(lanes, self.shape[-1]).view(torch.bfloat16)


@pytest.fixture(params=[*stored.FORMATS.values(), HighBytes], ids=lambda kind: kind.__name__)
def kind(request, monkeypatch):
    monkeypatch.setattr(stored, "FORMATS", dict(stored.FORMATS))
    return stored.register(request.param)


def values_for(kind, *shape, seed=0, device="cpu"):
    """Ones that the format holds exactly."""
    weight = weight_with_escapes(math.prod(shape[:-1]), shape[-1], seed, device).view(shape)
    if kind is HighBytes:
        weight = (weight.view(torch.int16) & -256).view(torch.bfloat16)
    return weight if kind.is_lossless else ops.unpack(packing.store(kind, weight))


@pytest.mark.parametrize("shape", [(1, 1), (33, 1001), (3, 32, 128), (5, 21, 70)], ids=str)
def test_values_come_back_through_an_update_and_a_pickle(kind, shape, device):
    weight = values_for(kind, *shape, device=device)
    held = packing.store(kind, weight)
    assert (held.shape, held.groups) == (shape, math.prod(shape[:-2]))
    assert_same_bits(ops.unpack(held), weight)
    assert ops.repack(held, -weight)
    assert_same_bits(ops.unpack(pickle.loads(pickle.dumps(held))), -weight)


@pytest.mark.parametrize("tokens", [5, 40])
@pytest.mark.parametrize("by_kernels", [False, True], ids=["as it comes", "by kernels"])
def test_a_gemm_has_the_plain_weights_bits(kind, by_kernels, tokens, device, request):
    if by_kernels:
        request.getfixturevalue("emulate_on_the_cpu")
    weight, x = values_for(kind, 40, 328, device=device), gaussian(tokens, 328, device=device)
    held, expected = packing.store(kind, weight), ops.deterministic_linear(x, weight)
    assert_same_bits(ops.deterministic_linear(x, held), expected)
    through_the_op = torch.compile(ops.deterministic_linear, backend="eager", fullgraph=True)
    assert_same_bits(through_the_op(x, held), expected)
    torch.compiler.reset()


@pytest.mark.usefixtures("emulate_on_the_cpu")
@pytest.mark.parametrize("shape", [(64, 256), (3, 30, 256)], ids=str)
def test_the_store_frees_the_unpacked_weight_and_follows_an_update(kind, shape, device):
    module, store = torch.nn.Module(), WeightStore(logging.getLogger(), bound=0)
    module.w13 = torch.nn.Parameter(values_for(kind, *shape, device=device).clone(), False)
    assert store.hold(kind, [FreedEntry("experts", module, "w13")]).nbytes < 0
    new = values_for(kind, *shape, device=device)
    new[-1] *= -1
    module.w13.data[-1].copy_(new[-1])
    store.refresh()
    assert_same_bits(ops.unpack(store.find(module, "w13").stored), new)
    assert_same_bits(module.w13.clone(), new)


@pytest.mark.parametrize(("word", "value"), [(2, 99), (3, 9)], ids=["format", "version"])
def test_a_buffer_of_another_format_or_a_later_version_is_not_decoded(
    kind, word, value, device, emulate_on_the_cpu
):
    held = packing.store(kind, values_for(kind, 16, 128, device=device))
    held.data[:16].view(torch.int32)[word] = value
    with pytest.raises(ValueError, match=r"holds version \d+ of format \d+"):
        ops.unpack(held)
    assert ops.packed_linear(gaussian(2, 128, device=device), held).isnan().all()


def test_an_unknown_or_borrowed_format_number_is_an_error():
    x, held = gaussian(2, 64), ops.pack(gaussian(16, 64))
    with pytest.raises(ValueError, match="No format has the number 77"):
        torch.ops.kernel_routes.linear(x, [None], [held.data], [77], [16], None, [False], 8, False)
    with pytest.raises(ValueError, match="No format has the number 77"):
        ops.packed_linear(x, HighBytes(*dataclasses.astuple(held)))
    borrower = type("Borrower", (HighBytes,), {"format_number": held.format_number})
    with pytest.raises(ValueError, match="Borrower is not a registered format"):
        ops.deterministic_linear(x, borrower(held.data, held.shape))
    with pytest.raises(ValueError, match="cannot have the format number 1"):
        stored.register(borrower)
