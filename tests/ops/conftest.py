import pytest

pytest.importorskip("torch")


@pytest.fixture
def emulate_on_the_cpu(device, monkeypatch):
    from support import gpus

    if device == "cpu":
        gpus.emulate(monkeypatch)
