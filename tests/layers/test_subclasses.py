from kernel_routes.engines.subclasses import unsupported_reason


class Layer:
    def forward(self): ...
    def load_weights(self): ...

    @property
    def expert_map(self): ...


class Loads(Layer):
    def load_weights(self): ...
    def _detect_format(self): ...


class Maps:
    @property
    def expert_map(self): ...


class Runs(Maps, Loads):
    def forward(self): ...


def test_a_subclass_may_change_only_how_it_is_loaded():
    assert unsupported_reason(Layer, Layer) is None
    assert unsupported_reason(Loads, Layer) is None
    assert unsupported_reason(Runs, Layer) == "Runs overrides expert_map, forward"
    assert unsupported_reason(Runs, Layer, ["forward"]) == "Runs overrides expert_map"
