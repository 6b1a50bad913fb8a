"""Passes over a graph from Dynamo, in place. Neither changes a bit of any result."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Size, SymBool, SymInt, Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from kernel_routes.layers.fusion.chain import CHAIN_OP
from kernel_routes.layers.linear.layer import LINEAR_OP
from kernel_routes.layers.norm.layer import ACTIVATION_OP, NORM_OP


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def _are_equal(sizes: Size, others: Size) -> bool:
    return len(sizes) == len(others) and statically_known_true(sym_eq(tuple(sizes), tuple(others)))


def _is_work(node: fx.Node) -> bool:
    """False for arithmetic on sizes. Any other node might write a tensor in place."""
    return not isinstance(_example(node), Size | SymBool | SymInt | int)


def _is_plain_add(node: fx.Node) -> bool:
    """Whether it adds with no broadcast or cast, into the layout that the norm's sum has."""
    total = _example(node)
    if node.target is not operator.add or total is None or not total.is_contiguous():
        return False
    return all(
        isinstance(term, Tensor)
        and term.dtype == total.dtype
        and _are_equal(term.shape, total.shape)
        for term in map(_example, node.args)
    )


def _last_work_before(node: fx.Node) -> fx.Node:
    node = node.prev
    while not _is_work(node):
        node = node.prev
    return node


def _result(op: fx.Node, index: int) -> fx.Node:
    """A node for one of the op's results.

    Named getitem_N, it would shift the names in the next layer's piece of the graph, and vLLM
    compiles like pieces once only if their text is the same.
    """
    return op.graph.create_node("call_function", operator.getitem, (op, index), name="routed")


def fuse_adds(module: fx.GraphModule) -> None:
    """Moves residual adds into the norms that follow them.

    Transformers' layers add first. That would be an ordinary kernel between two dependent launches,
    where the compiler's own norm needs none.
    """
    graph = module.graph
    for norm in graph.find_nodes(op="call_function", target=NORM_OP):
        add, weight, residual, key = norm.args
        if residual is not None or _last_work_before(norm) is not add or not _is_plain_add(add):
            continue
        add.append(norm)
        norm.args = add.args[0], weight, add.args[1], key
        norm.meta["example_value"] = [*_example(norm), _example(add)]
        with graph.inserting_after(norm):
            total = _result(norm, 1)
        add.replace_all_uses_with(total, propagate_meta=True)
        graph.erase_node(add)
    module.recompile()


@dataclass(frozen=True)
class _Chain:
    """A run of nodes that one op can replace, from its input `x` to its last result `out`."""

    x: fx.Node
    out: fx.Node
    residual: fx.Node | None = None
    total: fx.Node | None = None  # The last norm's sum, if anything reads it.
    nodes: tuple[fx.Node, ...] = ()
    layers: tuple[tuple[Any, Any], ...] = ()  # Each one's key, and its weight or bias.

    @property
    def has_the_ops_shape(self) -> bool:
        rows = _example(self.residual or self.x).shape[:-1]
        return _are_equal(_example(self.out).shape[:-1], rows)


def _extend_by_norm(chain: _Chain, norm: fx.Node) -> _Chain | None:
    first, weight, second, key = norm.args
    other: Any = second if first is chain.out else first
    results = {user.args[1]: user for user in norm.users if user.target is operator.getitem}
    if second is None or first is second:
        return None
    if 0 not in results or len(results) < len(norm.users):
        return None
    if chain.residual and (len(other.users) > 1 or other is not chain.total):
        return None
    return replace(
        chain,
        out=results[0],
        residual=chain.residual or other,
        total=results.get(1),
        nodes=(*chain.nodes, norm, *results.values()),
        layers=(*chain.layers, (key, weight)),
    )


def _extend(chain: _Chain, node: fx.Node) -> _Chain | None:
    """None unless the node continues the chain, and nothing else needs what it is fed."""
    if chain.nodes and [*chain.out.users] != [node]:
        return None
    if node.target is NORM_OP:
        return _extend_by_norm(chain, node)
    if node.args[:1] != (chain.out,):
        return None
    longer = replace(chain, out=node, nodes=(*chain.nodes, node))
    if node.target is LINEAR_OP:
        _, key, bias, _, fp32 = node.args
        return None if fp32 else replace(longer, layers=(*chain.layers, (key, bias)))
    if node.target is ACTIVATION_OP:
        _, key = node.args
        return replace(longer, layers=(*chain.layers, (key, None)))
    if node.op == "call_method" and node.target in ("view", "reshape"):
        old, new = _example(chain.out), _example(node)
        keeps_rows = old.dtype == new.dtype and _are_equal(old.shape[-1:], new.shape[-1:])
        return longer if keeps_rows else None
    return None


def _chains_from(node: Any) -> Iterator[_Chain]:
    """The chains that start at this node, shortest first. None skips over other work."""
    chain = _Chain(x=node.args[0], out=node.args[0])
    while True:
        longer = _extend(chain, node)
        if longer is None:
            return
        chain = longer
        yield chain
        while node in chain.nodes or not _is_work(node):
            node = node.next


def _replace_by_one_op(graph: fx.Graph, chain: _Chain) -> None:
    results = [chain.out] if chain.residual is None else [chain.out, chain.total]
    keys = [key for key, _ in chain.layers]
    operands = [operand for _, operand in chain.layers]
    columns = int(_example(chain.out).shape[-1])
    with graph.inserting_before(chain.nodes[0]):
        op = graph.call_function(CHAIN_OP, (chain.x, chain.residual, keys, operands, columns))
        op.meta["example_value"] = [_example(old or chain.residual) for old in results]
        for i, old in enumerate(results):
            if old:
                old.replace_all_uses_with(_result(op, i), propagate_meta=True)
    for node in reversed(chain.nodes):
        graph.erase_node(node)


def fuse_chains(module: fx.GraphModule) -> None:
    """Puts one op for each run of routed layers, which spares the host: see chain.py."""
    graph = module.graph
    for node in graph.nodes:  # This passes over nodes that are erased meanwhile.
        if node.target in (LINEAR_OP, NORM_OP, ACTIVATION_OP):
            chains = [c for c in _chains_from(node) if len(c.layers) > 1 and c.has_the_ops_shape]
            if chains:
                _replace_by_one_op(graph, chains[-1])
    module.recompile()
