"""The kernels that on-policy adds, on ragged shapes."""

import torch

from kernel_routes.routes.deterministic_experts import check as experts
from kernel_routes.routes.on_policy import check as policy

for module in (experts, policy):
    assert all(finding.passed for finding in module.check(torch.device("cuda")))
print("workload finished")
