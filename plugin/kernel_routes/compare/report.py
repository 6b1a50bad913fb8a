"""A comparison's summary as tables."""

from typing import Any

from kernel_routes import text

_ESTIMATE = "{mean:.4f} +/- {half_width:.4f}"
_AGREEMENT_ROWS = {
    "matching prompts": "{matching_prompts}/{prompts}",
    "matching tokens": "{matching_tokens}/{tokens}",
    "mean gap": "{mean_gap:.4f}",
    "largest gap": "{largest_gap:.4f}",
    "strays": "{strays}",
}


def _runs(summary: dict[str, Any]) -> str:
    times = {name: ms for name, ms in summary["ms_per_token"].items() if ms is not None}
    if not times:
        return ""
    columns = [summary["agreement"].get(name) for name in times]
    rows = [["", *times], ["ms per token", *(f"{ms:.2f}" for ms in times.values())]]
    if any(columns):
        for label, cell in _AGREEMENT_ROWS.items():
            rows.append([label, *(cell.format(**each) if each else "" for each in columns)])
        bits = (("yes" if each["equal_bits"] else "no") if each else "" for each in columns)
        rows.append(["equal bits", *bits])
    return text.table(rows)


def _drift(summary: dict[str, Any]) -> str:
    drift = summary["drift"]
    if not drift:
        return ""
    heading = f"scored: {drift['steps']} steps of {drift['prompts']} prompts"
    rows = [[heading, "mean gap"], ["the baseline's noise", f"{drift['baseline_noise']:.4f}"]]
    rows.append(["rounding noise", f"{drift['noise']:.4f}"])
    for name in ("repeated_error", "extra_noise"):
        rows.append([name.replace("_", " "), _ESTIMATE.format(**drift[name])])
    rows.append(["worst steps", f"{drift['worst_steps']:.1f} times the baseline's"])
    return text.table(rows)


def _token(token: str | None) -> str:
    return "the end" if token is None else repr(token)


def _divergences(summary: dict[str, Any]) -> str:
    lines = []
    for name, agreement in summary["agreement"].items():
        first = agreement["first_divergence"]
        if first:
            lines.append(
                f"First divergence of {name}: prompt {first['prompt']}, token {first['token']}, "
                f"{_token(first['found'])} in place of {_token(first['expected'])}."
            )
    return "\n".join(lines)


def _scores(summary: dict[str, Any]) -> str:
    estimates = ("baseline", "candidate", "difference")
    rows = [
        [
            score["name"],
            str(score["documents"]),
            *(_ESTIMATE.format(**score[name]) for name in estimates),
            f"{score['baseline_spread']:.4f}",
        ]
        for score in summary["scores"]
    ]
    heading = ["score", "documents", *estimates, "baseline's spread"]
    return text.table([heading, *rows]) if rows else ""


def render(summary: dict[str, Any]) -> str:
    servers = [[role, at["url"], at["model"] or ""] for role, at in summary["servers"].items()]
    ending = (
        f"{summary['verdict'].capitalize()}. {summary['reason']}",
        f"The results are in {summary['output']}",
    )
    parts = (
        text.table(servers),
        _runs(summary),
        _divergences(summary),
        _drift(summary),
        _scores(summary),
    )
    return "\n\n".join(filter(None, (*parts, "\n".join(map(text.printable, ending)))))
