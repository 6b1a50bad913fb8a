"""Why no route can serve a layer of experts, in words that both engines and `explain` share."""

LORA = "LoRA is on, and adapters of experts need their plain weights"
EPLB = "EPLB moves experts between ranks as plain tensors"
UNGATED = "its experts are not gated"
WEIGHTED_INPUT = "it applies the router's weights to the experts' input"
SUMMED_BY_THE_MODEL = "the model sums the experts' outputs itself"


def first(conditions: dict[str, object]) -> str | None:
    """Takes a condition for each reason, and returns the first reason whose condition holds."""
    for reason, holds in conditions.items():
        if holds:
            return reason
    return None
