import contextlib
import logging

import pytest

from kernel_routes.errors import RouteError

torch = pytest.importorskip("torch")
nn = torch.nn

from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.routes.gated_residual import model as route


def module_with(streams=4, dtype=torch.bfloat16):
    module = nn.Module()
    module.hc_count = streams
    module.down = nn.Linear(8 * streams, 16 + streams, bias=False, dtype=dtype)
    module.input_mix_weight_up = nn.Linear(16, 8 * streams, bias=False, dtype=dtype)
    return module.requires_grad_(False)


def attach(module, offloads=False):
    log = logging.getLogger("route")
    loaded = LoadedModel(module, False, offloads, 0, 0, contextlib.nullcontext, log)
    site = route.Site("site", module, "down", round_sums=True)
    return route.GatedResidual("gated-residual", loaded, [site])


def test_a_site_that_it_cannot_serve_is_left_to_the_engine_with_a_reason():
    adapted = module_with()
    adapted.down.base_layer = nn.Identity()
    for module, reason in (
        (adapted, "LoRA"),
        (module_with(dtype=torch.float32), "bfloat16"),
        (module_with(streams=17), "16 streams"),
    ):
        report = attach(module).report()
        assert route.find(module) is None
        assert [reason in text for text in report.declined.values()] == [True, True]


def test_offloading_is_refused():
    with pytest.raises(RouteError, match="offloads"):
        attach(module_with(), offloads=True)


def test_a_compiled_graph_counts_its_calls_and_reads_updated_weights():
    module = module_with()
    xn = torch.ones(3, 32, dtype=torch.bfloat16)
    running = attach(module)
    site = route.find(module)
    mix = torch.compile(lambda x: site.mix(site.down(x)[0], x), fullgraph=True, backend="eager")
    assert (mix(xn) != 0.5).any()
    module.input_mix_weight_up.weight.zero_()
    assert (mix(xn) == 0.5).all()
    assert list(running.report().calls.values()) == [2, 2]
