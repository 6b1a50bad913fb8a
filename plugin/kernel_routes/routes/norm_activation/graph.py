"""Moves a traced model's residual adds into the norms that follow them.

Transformers' layers add first. That would be an ordinary kernel between two dependent launches,
where the compiler's own norm needs none. The norm gives the same bits either way.
"""

import operator
from typing import Any

from torch import Size, SymBool, SymInt, Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from kernel_routes.routes.norm_activation.layer import NORM_OP


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def _is_plain_add(node: fx.Node) -> bool:
    """With no broadcast and no cast, and a result that is laid out as the norm's sum is."""
    total = _example(node)
    if node.target is not operator.add or total is None or not total.is_contiguous():
        return False
    return all(
        isinstance(term, Tensor)
        and (term.dtype, term.ndim) == (total.dtype, total.ndim)
        and statically_known_true(sym_eq(tuple(term.shape), tuple(total.shape)))
        for term in map(_example, node.args)
    )


def _last_step_before(node: fx.Node) -> fx.Node:
    """Arithmetic on sizes does not count. Anything else might write the sum in place."""
    while isinstance(_example(node := node.prev), Size | SymBool | SymInt | int):
        pass
    return node


def fuse_adds(module: fx.GraphModule) -> None:
    """In place, on a graph from Dynamo."""
    graph = module.graph
    for norm in graph.find_nodes(op="call_function", target=NORM_OP):
        add, weight, residual, key = norm.args
        if residual is not None or _last_step_before(norm) is not add or not _is_plain_add(add):
            continue
        add.append(norm)
        norm.args = add.args[0], weight, add.args[1], key
        norm.meta["example_value"] = [*_example(norm), _example(add)]
        with graph.inserting_after(norm):
            total = graph.call_function(operator.getitem, (norm, 1))
        add.replace_all_uses_with(total, propagate_meta=True)
        graph.erase_node(add)
    module.recompile()
