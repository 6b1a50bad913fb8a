import numpy as np
import torch


def by_sorting(scores, lengths, k, starts=None):
    """NumPy's stable sort, which holds -0.0 equal to 0.0 and puts NaN last."""
    out = torch.full((len(scores), k), -1, dtype=torch.int32)
    for i, row in enumerate(scores.cpu().double().numpy()):
        start = 0 if starts is None else starts[i]
        best = np.sort(np.argsort(-row[start : start + lengths[i]], kind="stable")[:k])
        out[i, : len(best)] = torch.from_numpy(best)
    return out


def rows_of_every_kind(length):
    noise = torch.randn(length, generator=torch.Generator().manual_seed(length))
    ramp, pattern = torch.arange(length).float(), torch.arange(length)
    specials = torch.tensor([float("nan"), -float("nan"), -0.0, 0.0, 1e-45, -1e-45, -torch.inf])
    kinds = {
        "Gaussian": noise,
        "tied": noise.mul(2).round(),
        "all equal": torch.full((length,), 3.0),
        "near-equal": 10 + 0.3 * noise,
        "last bits": 1 + noise.abs().mul(3).round() * 2**-23,
        "rising": ramp,
        "falling": -ramp,
        "zeros of both signs": noise.sign() * 0,
        "specials": specials[pattern * 5 % 7],
        "mostly NaN": torch.where(pattern % 1000 == 7, -torch.inf, float("nan")),
        "infinities": torch.where(noise > 1, torch.inf, noise),
    }
    return torch.stack(list(kinds.values()))
