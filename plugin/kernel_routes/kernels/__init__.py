"""One launcher for each file in csrc/, and `dispatch`, which chooses between them.

A launcher's `prepare` looks only at its operands' layouts, so they may be meta tensors. It returns
a function that fills the outputs for any operands with those layouts.
"""
