import pytest
import torch

from kernel_routes.kernels.attention import topk as kernel
from kernel_routes.ops import topk
from support.topk import by_sorting, rows_of_every_kind


def padded_case(length, device):
    """Rows of every kind, at every alignment, between scores that would win if they were read."""
    rows = rows_of_every_kind(length)
    starts = [i % 5 for i in range(len(rows))]
    storage = torch.full((len(rows), length + 14), torch.inf)
    for row, start, values in zip(storage, starts, rows, strict=True):
        row[1 + start : 1 + start + length] = values
    bounds = (torch.tensor(t, dtype=torch.int32) for t in ([length] * len(rows), starts))
    return storage.to(device)[:, 1:-3], *(t.to(device) for t in bounds)


def expected_for(scores, lengths, k, starts=None):
    return by_sorting(scores, lengths.tolist(), k, None if starts is None else starts.tolist())


@pytest.mark.parametrize("length", [0, 1, 511, 512, 513, 2049, 8192, 16385, 65536, 262144])
def test_it_equals_a_stable_sort_on_every_repeat(length, device):
    scores, lengths, starts = padded_case(length, device)
    for k in (1, 37, 512, 2048) if device == "cuda" or length < 9000 else (512,):
        expected = expected_for(scores, lengths, k, starts).to(device)
        for _ in range(100 if device == "cuda" else 1):
            assert torch.equal(topk(scores, lengths, k, starts), expected)


@pytest.mark.usefixtures("emulate_on_the_cpu")
@pytest.mark.parametrize("length", [0, 40, 41, 700, 2300])
def test_the_kernel_in_one_sweep_and_in_several(length, device):
    scores, lengths, starts = padded_case(length, device)
    out = torch.full((len(scores), 44), -7, dtype=torch.int32, device=device)
    fill = kernel.prepare(0, out[:, :40], scores, kernel.Schedule(threads=64))
    fill(out[:, :40], scores, lengths, starts)
    assert torch.equal(out[:, :40].cpu(), expected_for(scores, lengths, 40, starts))
    assert (out[:, 40:] == -7).all()


@pytest.mark.usefixtures("emulate_on_the_cpu")
def test_bounds_past_int32_do_not_wrap_round(device):
    scores = rows_of_every_kind(100)[:4].to(device)
    lengths = torch.tensor([2**31, 2**32 + 3, -(2**32) + 50, 100], device=device)
    starts = torch.tensor([0, -(2**32) + 50, 0, 2**32], device=device)
    out = torch.empty((4, 40), dtype=torch.int32, device=device)
    kernel.prepare(0, out, scores, kernel.Schedule(threads=64))(out, scores, lengths, starts)
    assert torch.equal(out.cpu(), by_sorting(scores, [100, 100, 0, 0], 40))


def test_lengths_differ_and_are_cut_at_the_edge(device):
    scores = rows_of_every_kind(70_000).to(device)
    lengths = torch.tensor([70_000, 0, 9000, 600, 33_333, -4, 99_999, 512, 8193, 20_000, 3])
    expected = expected_for(scores, lengths.clamp(min=0), 512)
    for view in (scores, scores.T.contiguous().T):
        assert torch.equal(topk(view, lengths.to(device), 512).cpu(), expected)
    assert topk(scores[:0], lengths[:0].to(device), 8).shape == (0, 8)


@pytest.mark.gpu
@pytest.mark.parametrize("copies", [5, 9, 30])
def test_more_rows_take_smaller_clusters_and_agree(copies):
    scores, lengths, starts = padded_case(40_001, "cuda")
    found = topk(scores.repeat(copies, 1), lengths.repeat(copies), 512, starts.repeat(copies))
    assert torch.equal(found.cpu(), expected_for(scores, lengths, 512, starts).repeat(copies, 1))


@pytest.mark.gpu
def test_a_graph_follows_new_scores_and_lengths():
    scores = torch.zeros(8, 65536, device="cuda")
    lengths = torch.zeros(8, dtype=torch.int32, device="cuda")
    topk(scores, lengths, 512)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = topk(scores, lengths, 512)
    for turn in range(64):
        scores.normal_(), lengths.random_(1024 * (turn + 1)), out.fill_(-7)
        graph.replay()
        assert torch.equal(out.cpu(), expected_for(scores, lengths, 512))


def test_it_is_a_well_formed_op(device):
    scores, lengths, starts = padded_case(50, device)
    torch.library.opcheck(torch.ops.kernel_routes.topk, (scores.nan_to_num(), lengths, 8, starts))


def test_bad_arguments_are_named():
    scores, lengths = torch.zeros(2, 9), torch.tensor([1, 2])
    for call, message in (
        (lambda: topk(scores.half(), lengths, 4), "float32 matrix"),
        (lambda: topk(scores, lengths, 2049), "k must be from 1 to 2048"),
        (lambda: topk(scores, lengths.float(), 4), "lengths must be int32"),
        (lambda: topk(scores, lengths, 4, lengths[:1]), "row_starts must have 2 values"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()
