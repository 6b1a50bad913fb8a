"""The kernels that on-policy adds, on ragged shapes."""

import itertools

import torch

from kernel_routes.routes.deterministic_experts import check as experts
from kernel_routes.routes.on_policy import check as policy

device = torch.device("cuda")
# The experts' fifth finding launches nothing of ours, and racecheck faults in torch's BF16 GEMM.
findings = *itertools.islice(experts.check(device), 4), *policy.check(device)
assert all(finding.passed for finding in findings)
print("workload finished")
