import pytest

pytest.importorskip("torch")


@pytest.fixture
def emulate_on_the_cpu(device, monkeypatch):
    from support import gpus

    if device == "cpu":
        gpus.emulate(monkeypatch)


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request, monkeypatch):
    """The device for the CPU path, for the kernels through the emulator, and for a GPU."""
    from support import gpus

    if request.param == "emulated":
        gpus.emulate(monkeypatch)
    return "cuda" if request.param == "cuda" else "cpu"
