"""One launcher for each kernel in csrc/, grouped by operator.

Where an operator has choices, its `heuristics` picks the kernel and the schedule, and its `runtime`
prepares and preloads what was picked.

A launcher's `prepare` looks only at its operands' layouts, so they may be meta tensors. It returns
a function that fills the outputs for any operands with those layouts.
"""
