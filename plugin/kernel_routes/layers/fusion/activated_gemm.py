"""An MLP's packed gate-and-up GEMM and its activation as one kernel: a launch and a pass fewer.

Nothing else may read the GEMM's result. A compiled graph shows that, and its chain calls `run`
(chain.py). In an MLP that is not compiled, the two layers are still called in turn (mlp.py): the
GEMM's layer returns the activated result, and the activation's layer passes it on.
"""

import enum
from typing import TYPE_CHECKING

from torch import Tensor

from kernel_routes.ops import library

if TYPE_CHECKING:
    from kernel_routes.layers.linear.layer import RoutedLinear
    from kernel_routes.layers.norm.layer import RoutedActivation


class State(enum.Enum):
    """Where the `forward` of an MLP that is not compiled has got to."""

    IDLE = enum.auto()  # It is not running, so each layer does only its own work.
    AWAITING_GEMM = enum.auto()
    AWAITING_ACTIVATION = enum.auto()  # The GEMM's layer has returned an activated result.


# Reading a member through its class is slow, and each call of an MLP reads six.
_IDLE = State.IDLE
_AWAITING_GEMM = State.AWAITING_GEMM
_AWAITING_ACTIVATION = State.AWAITING_ACTIVATION


class ActivatedGemm:
    """Both layers refer to it as their `fusion`."""

    def __init__(self, gemm: "RoutedLinear", activation: "RoutedActivation") -> None:
        self.gemm = gemm
        self.activation = activation
        self.has_run = False
        self.state = _IDLE
        self._result: Tensor | None = None  # Kept, so that no other tensor can take its address.
        gemm.fusion = self
        activation.fusion = self

    def find_plan(self, x: Tensor, bias: Tensor | None) -> library.Run | None:
        """None if the layers must run separately for this call."""
        return self.gemm.find_plan(x, bias, self.activation.kind)

    def run(self, plan: library.Run, x: Tensor, bias: Tensor | None) -> Tensor:
        self.has_run = True
        self.activation.calls += 1
        return self.gemm.run_plan(plan, x, bias)

    def begin_forward(self) -> None:
        self.state = _AWAITING_GEMM

    def try_run(self, x: Tensor, bias: Tensor | None) -> Tensor | None:
        """For the GEMM's layer: the activated result, or None if it is to run on its own."""
        if self.state is _IDLE:
            return None
        plan = self.find_plan(x, bias)
        if plan is None:
            return None
        self._result = self.run(plan, x, bias)
        self.state = _AWAITING_ACTIVATION
        return self._result

    def take_result(self, x: Tensor) -> bool:
        """For the activation's layer: whether x is the result of `try_run`, and so activated."""
        if self.state is not _AWAITING_ACTIVATION:
            return False
        result = self._result
        assert result is not None
        # Transformers' layers give it a batch dimension on the way, so x may be a view.
        if x.data_ptr() != result.data_ptr() or x.size(-1) != result.size(-1):
            return False
        self._result = None
        self.state = _AWAITING_GEMM
        return True

    def end_forward(self) -> State:
        """Returns the state that the MLP's `forward` ended in."""
        last_state = self.state
        self.state = _IDLE
        self._result = None
        return last_state
