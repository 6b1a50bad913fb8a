import inspect
import json
import re
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")

from kernel_routes import ops
from kernel_routes.selection import ROUTES
from kernel_routes.validate import suite
from kernel_routes.validate.suite import FAMILIES
from kernel_routes.validate.suite.references import gdn, selection
from kernel_routes.validate.trace.folder import read_folder

SOLUTIONS = {f"{f.name}-{s.name}": s for f in FAMILIES for s in f.solutions}


def test_it_passes_on_the_cpu(tmp_path, monkeypatch):
    # With AMX, torch's own GEMM reads past the rows of a strided input, and rightly fails.
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX512_CORE_BF16")
    command = [sys.executable, "-m", "kernel_routes", "validate", "--device=cpu", "--json"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    statuses = {s["solution"]: s["status"] for s in json.loads(result.stdout)["solutions"]}
    assert statuses == {
        name: "passed" if "cpu" in solution.hardware else "not_run"
        for name, solution in SOLUTIONS.items()
    }


def test_the_folder_for_a_gpu_is_well_formed(tmp_path):
    suite.write(tmp_path, "cuda")
    contents = read_folder(tmp_path, (), ())
    assert {solution.name for solution in contents.solutions} == set(SOLUTIONS)
    assert all(problem.workloads for problem in contents.problems.values())


def test_every_op_has_a_solution():
    modules = {inspect.getmodule(solution.function) for solution in SOLUTIONS.values()}
    called = set(re.findall(r"\bops\.(\w+)", "".join(map(inspect.getsource, modules))))
    assert {name for name in ops.__all__ if not name.endswith(("Weight", "Error"))} <= called


def test_the_manual_lists_every_solution(request):
    page = (request.config.rootpath / "docs" / "definitions.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \|[^|]*\|([^|]*)\|$", page, re.MULTILINE)
    listed = {f"{name}-{found}" for name, cell in rows for found in re.findall(r"`(\w+)`", cell)}
    assert listed == set(SOLUTIONS)


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.name)
def test_auto_holds_only_routes_that_were_preferred_to_another_kernel(route, request):
    places = route.measured_ahead + route.measured_ahead_if_invariant
    assert bool(places) == (route.preferred_as in SOLUTIONS)
    runs = json.loads((request.config.rootpath / "docs" / "preferred.json").read_text()).values()
    for _, arch in places:
        definition = route.preferred_as.partition("-")[0]
        found = [r["preferred"][definition][arch] for r in runs if definition in r["preferred"]]
        for choice in found:
            ranked = [candidate["solution"] for candidate in choice["candidates"]]
            # It is faster than the one that `auto` takes, but holds the weights twice.
            assert next(s for s in ranked if s != "aux_projections-packed") == route.preferred_as
        assert max(len(choice["candidates"]) for choice in found) > 1


def test_the_topk_reference_ranks_special_values():
    nan, inf = float("nan"), float("inf")
    score = torch.tensor([[9, nan, -0.0, -inf, 0.0, inf, 9]]).expand(4, -1)
    lengths, starts = torch.tensor([5, 3, 2, 0]), torch.tensor([1, 1, 1, 0])
    expected = [[1, 4], [1, 2], [0, 1], [-1, -1]]
    assert selection.offset_topk(score, lengths, 2, starts).tolist() == expected


def test_the_gdn_references_agree_with_transformers():
    """No solution of theirs runs on a CPU, so nothing else here would show them wrong."""
    model = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    torch.manual_seed(0)
    (q, k), v, (a, b) = torch.randn(2, 6, 2, 16), torch.randn(6, 4, 8), torch.randn(2, 6, 4)
    (a_log, dt_bias), pool, slot = torch.randn(2, 4), torch.randn(3, 4, 8, 16), torch.tensor([2])
    g, beta = -a_log.exp() * torch.nn.functional.softplus(a + dt_bias), b.sigmoid()
    out, state = model.torch_recurrent_gated_delta_rule(
        *(x[None] for x in (q.repeat_interleave(2, 1), k.repeat_interleave(2, 1), v, g, beta)),
        initial_state=pool[slot].mT,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    whole = gdn.prefill(q, k, v, g, beta, 0.25, pool, slot, torch.tensor([0, 6]))
    torch.testing.assert_close(whole, (out[0], state.mT))
    first = gdn.decode(a_log, a[:1], dt_bias, q[:1], k[:1], v[:1], b[:1], pool, slot, 0.25)
    torch.testing.assert_close(first[0], out[0, :1])
