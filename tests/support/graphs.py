import torch
from torch.utils._pytree import tree_leaves


def capture(function):
    """Returns a function that poisons the graph's outputs, replays it, and returns them."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = function()

    def replay():
        for out in tree_leaves(outputs):
            out.fill_(float("nan"))
        graph.replay()
        return outputs

    return replay
