"""policy.json: what counts as right for each definition."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from kernel_routes.validate.trace.definitions import Argument, Definition
from kernel_routes.validate.trace.documents import Node, inside, read_json

POLICY_FILE = "policy.json"
_TOLERANCES = ("atol", "rtol", "rms_tol")
_TIE_INPUTS = ("scores", "starts", "lengths")


@dataclass(frozen=True)
class Comparison:
    """How one output is held against the reference's. The tolerances are flashinfer-bench's."""

    exact: bool = False
    atol: float = 1e-2
    rtol: float = 1e-2
    rms_tol: float = 0.0
    non_finite: bool = False
    ordered: bool = True
    # The inputs that say which indices tie. With no scores, the reference's choice is binding.
    scores: str | None = None
    starts: str | None = None
    lengths: str | None = None


@dataclass(frozen=True)
class Policy:
    outputs: dict[str, Comparison]
    mutates: tuple[str, ...]
    views: tuple[str, ...]
    repeatable: bool = True
    diagnostic: "Policy | None" = None


def _comparison(node: Node, output: Argument, definition: Definition) -> Comparison:
    given = node.fields(("exact", *_TOLERANCES, "non_finite", "ordered", "ties", *_TIE_INPUTS))
    exact = node["exact"].flag(False)
    is_integer = output.dtype is not None and not output.dtype.is_floating_point
    tolerances = {key: given[key].amount() for key in _TOLERANCES if key in given}
    for key in tolerances:
        if exact or is_integer:
            node[key].fail("integers and exact outputs take no tolerance.")
    any_tie = "ties" in given and given["ties"].choice(("reference", "any")) == "any"
    if any_tie and not (is_integer and output.shape):
        node["ties"].fail("applies only to tensors of indices.")
    for key in _TIE_INPUTS:
        if key in given and not any_tie:
            node[key].fail('needs "ties": "any".')
    names = {key: given[key].choice(definition.inputs) for key in _TIE_INPUTS if key in given}
    if any_tie and "scores" not in names:
        node["scores"].expect(False, "the input that the indices point into")
    comparison = Comparison(
        exact=exact,
        non_finite=node["non_finite"].flag(False),
        ordered=node["ordered"].flag(True),
        scores=names.get("scores"),
        starts=names.get("starts"),
        lengths=names.get("lengths"),
    )
    if not tolerances:
        return comparison
    atol, rtol, rms_tol = (tolerances.get(key, 0.0) for key in _TOLERANCES)
    return replace(comparison, atol=atol, rtol=rtol, rms_tol=rms_tol)


def _outputs(node: Node, definition: Definition) -> dict[str, Comparison]:
    return {
        name: _comparison(item, definition.outputs[name], definition)
        for name, item in node["outputs"].fields(definition.outputs).items()
    }


def default_policy(definition: Definition) -> Policy:
    outputs = dict.fromkeys(definition.outputs, Comparison())
    return Policy(outputs, mutates=definition.in_place, views=tuple(definition.inputs))


def parse_policy(node: Node, definition: Definition) -> Policy:
    def inputs(key: str) -> tuple[str, ...]:
        return tuple(item.choice(definition.inputs) for item in node[key].elements())

    given = node.fields(("outputs", "mutates", "views", "repeatable", "diagnostic"))
    default = default_policy(definition)
    policy = Policy(
        outputs=default.outputs | _outputs(node, definition),
        mutates=default.mutates + inputs("mutates"),
        views=inputs("views") if "views" in given else default.views,
        repeatable=node["repeatable"].flag(True),
    )
    strict = node["diagnostic"]
    if not strict.fields(("outputs", "repeatable")):
        return policy
    diagnostic = replace(
        policy,
        outputs=policy.outputs | _outputs(strict, definition),
        repeatable=strict["repeatable"].flag(policy.repeatable),
    )
    return replace(policy, diagnostic=diagnostic)


def read_policies(folder: Path, definitions: Mapping[str, Definition]) -> dict[str, Policy]:
    path = inside(folder, POLICY_FILE)
    given = read_json(path).fields(definitions) if path.exists() else {}
    return {
        name: parse_policy(given[name], definition) if name in given else default_policy(definition)
        for name, definition in definitions.items()
    }
