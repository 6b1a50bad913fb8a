"""Top-k and top-p's cutoffs."""

import pytest

torch = pytest.importorskip("torch")

from kernel_routes.ops import truncation
from support.tensors import assert_same_bits

COLUMNS = 5003
SETTINGS = [(COLUMNS, 0.9), (20, 1.0), (20, 0.8), (1, 0.5), (COLUMNS, 1e-6), (3000, 0.999)]


def rows_of(device, dtype=torch.float32):
    values = 3 * torch.randn(len(SETTINGS), COLUMNS, generator=torch.Generator().manual_seed(0))
    return values.to(device, dtype)


def cutoffs(logits, settings):
    top_k, top_p = (
        torch.tensor(each, device=logits.device) for each in zip(*settings, strict=True)
    )
    widest = max((k for k, p in settings if k < logits.shape[1] or p < 1), default=1)
    return truncation.cutoffs(logits, top_k, top_p, widest)


def by_the_definition(row, top_k, top_p):
    ranked = sorted(row.tolist(), reverse=True)[:top_k]
    reached = 0.0
    for logit, share in zip(ranked, torch.tensor(ranked).double().softmax(0), strict=True):
        reached += share
        if top_p < 1 and reached >= top_p:
            return logit
    return ranked[-1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cutoffs_are_those_of_float64(device, dtype):
    logits = rows_of(device, dtype)
    expected = [by_the_definition(row, *each) for row, each in zip(logits, SETTINGS, strict=True)]
    assert cutoffs(logits, SETTINGS)[:, 0].tolist() == expected


def test_a_row_has_its_cutoff_in_any_batch_order_and_band(device, monkeypatch):
    logits = rows_of(device)
    together = cutoffs(logits, SETTINGS)
    alone = [cutoffs(row[None], [each]) for row, each in zip(logits, SETTINGS, strict=True)]
    assert_same_bits(torch.cat(alone), together)
    monkeypatch.setattr(truncation, "_MOST_SORTED", 4 * COLUMNS)
    assert_same_bits(cutoffs(logits.flip(1), SETTINGS), together)


def test_a_row_with_no_limit_keeps_everything_beside_one_that_has(device):
    logits = rows_of(device)[:2]
    logits[0, 7] = -200  # Its probability is too small to count.
    for other in ((5, 0.9), (COLUMNS, 0.9)):
        is_kept = logits >= cutoffs(logits, [(COLUMNS, 1.0), other])
        assert is_kept[0].all()
        assert not is_kept[1].all()


def test_ties_masked_tokens_and_nans(device):
    inf, nan = torch.inf, torch.nan
    logits = torch.tensor([[1, 2, 1, 0], [-inf, 0, -inf, -0.0], [nan] * 4], device=device)
    found = cutoffs(logits, [(2, 1.0), (3, 0.9), (3, 0.9)])
    assert (logits >= found).int().tolist() == [[1, 1, 1, 0], [0, 1, 0, 1], [0, 0, 0, 0]]
