"""The gated delta net's kernels, for prefill and decode, with padding and checkpoints."""

from kernel_routes.ops.gated_delta_net import advance_delta_net
from kernel_routes.ops.gated_norm import gated_rms_norm
from support.delta_nets import inputs, pools, starts, with_vectors

for heads, channels_first in (((1, 3), True), ((16, 32), False)):
    prompts = inputs(45, *heads, device="cuda")
    states = pools(prompts, 3, [1, -1, 0], channels_first=channels_first)
    fresh = with_vectors(
        states,
        has_initial_state=[False] * 3,
        checkpoint_offsets=[17, 0, 0],
        checkpoint_slots=[2, -1, -1],
    )
    prefilled = advance_delta_net(*prompts, starts([37, 2, 3], "cuda"), fresh)
    decoded = advance_delta_net(*prompts.rows(slice(3)), starts([1, 1, 1], "cuda"), states)
    for out in (prefilled, decoded):
        assert gated_rms_norm(out, out, out[0, 0], 1e-6).cpu().isfinite().all()
print("workload finished")
