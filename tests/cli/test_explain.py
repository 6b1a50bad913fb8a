import json
from pathlib import Path

import pytest

from kernel_routes import gpus
from kernel_routes.cli import main

PROFILES = sorted((Path(__file__).parents[2] / "envs").glob("*.env"))


def explain(capsys, *arguments):
    assert main(["explain", "--json", *map(str, arguments)]) == 0
    return json.loads(capsys.readouterr().out)


def test_auto_is_narrowed_by_architecture(capsys, monkeypatch):
    monkeypatch.setenv("KERNEL_ROUTES", "auto")
    assert "packed-linear" in explain(capsys, "--arch", "9.0")["active"]
    turing = explain(capsys, "--arch", "sm_75")
    assert turing["active"] == []
    assert "sm_80" in {r["name"]: r["reason"] for r in turing["routes"]}["packed-linear"]


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_100", "sm_120"])
@pytest.mark.parametrize("routes", ["auto", "off"])
def test_the_packed_routes_are_candidates_on_unmeasured_gpus(arch, routes, capsys, monkeypatch):
    monkeypatch.setenv("KERNEL_ROUTES", routes)
    assert main(["explain", "--arch", arch]) == 0
    rows = [row for row in capsys.readouterr().out.splitlines() if "start-up will measure" in row]
    assert [row.split()[0] for row in rows] == ["packed-linear", "packed-experts", "packed-kv"]
    assert all("candidate" in row for row in rows)
    assert not any(route["candidate"] for route in explain(capsys, "--arch", "sm_90")["routes"])


@pytest.mark.parametrize(
    "content",
    [
        b"KERNEL_ROUTES=packed-linear",
        b"\xef\xbb\xbfexport KERNEL_ROUTES='packed-linear'  # it's on\r\n\r\n",
        b'# comment\nHF_TOKEN\nNOTE=it\'s\nKERNEL_ROUTES=off\nKERNEL_ROUTES = "Packed_Linear"\n',
        "KERNEL_ROUTES=packed-linear # on\n".encode("utf-16"),
        b"export HF_HOME=/data KERNEL_ROUTES=packed-linear NOTE='a b'",
        b"JAVA_OPTS=-Xmx1g MODE=fast\nKERNEL_ROUTES=packed-linear",
    ],
)
def test_env_files_as_people_write_them(content, tmp_path, capsys):
    (tmp_path / "a.env").write_bytes(content)
    assert explain(capsys, "--env-file", tmp_path / "a.env")["active"] == ["packed-linear"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("KERNEL_ROUTES=packed-liner", "Did you mean packed-linear?"),
        ("KERNEL_ROUTES=aux-gemv-exact\nVLLM_BATCH_INVARIANT=1", "VLLM_BATCH_INVARIANT is set"),
        ("\nKERNEL_ROUTES: auto", "line 2"),
        ("KERNEL_ROUTES='auto", "line 1"),
        (None, "Cannot read"),
        ("HF_HOME=/data KERNEL_ROUTES=auto", "a shell would set KERNEL_ROUTES here"),
        ("export KERNEL_ROUTES=gather, auto", "a shell would leave 'auto' out"),
        pytest.param("#" * (2**20 + 1), "over the limit of 1 MiB", id="too large"),
    ],
)
def test_bad_settings_exit_2(content, message, tmp_path, capsys):
    if content:
        (tmp_path / "a.env").write_text(content)
    assert main(["explain", "--env-file", str(tmp_path / "a.env")]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("value", ['"packed-linear"', "'packed-linear' # on", "packed-linear # on"])
def test_a_value_as_docker_passes_it_on_means_what_it_means_in_the_file(
    value, tmp_path, capsys, monkeypatch
):
    (tmp_path / "a.env").write_text(f"KERNEL_ROUTES={value}")
    assert explain(capsys, "--env-file", tmp_path / "a.env")["active"] == ["packed-linear"]
    monkeypatch.setenv("KERNEL_ROUTES", value)
    assert explain(capsys)["active"] == ["packed-linear"]


def test_quotes_on_an_engines_own_variable_are_pointed_out(tmp_path, capsys):
    (tmp_path / "a.env").write_text('VLLM_PLUGINS="kernel_routes"')
    (warning,) = explain(capsys, "--env-file", tmp_path / "a.env")["warnings"]
    assert warning.endswith("Write VLLM_PLUGINS=kernel_routes")


def test_an_allow_list_that_drops_the_plugin_is_pointed_out(capsys, monkeypatch):
    monkeypatch.setenv("KERNEL_ROUTES", "packed-linear")
    monkeypatch.setenv("VLLM_PLUGINS", "other")
    monkeypatch.setenv("SGLANG_PLUGINS", "other, kernel_routes")
    (warning,) = explain(capsys)["warnings"]
    assert warning.startswith("VLLM_PLUGINS")


@pytest.mark.parametrize("profile", PROFILES, ids=lambda path: path.name)
def test_every_profile_selects_a_route(profile, capsys):
    assert explain(capsys, "--env-file", profile)["active"]


def test_the_tiles_of_an_architecture_and_where_they_come_from(capsys, monkeypatch):
    def sources(arch):
        return {tile["source"] for tile in explain(capsys, "--arch", arch)["tiles"]}

    assert sources("sm_75") == {"the table, not measured"}
    assert "the table, measured" in sources("sm_90")
    assert sources("cpu") == set()
    monkeypatch.setenv("KERNEL_ROUTES_TILE", "16x8x4")
    assert sources("sm_90") == {"KERNEL_ROUTES_TILE"}
    assert main(["explain", "--arch", "sm_75"]) == 2
    assert "limit on sm_75 is 64 KiB" in capsys.readouterr().err
    monkeypatch.setenv("KERNEL_ROUTES", "gated-residual")  # Its blocks have fewer warps.
    assert sources("sm_75") == {"KERNEL_ROUTES_TILE"}


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("h100", "H100"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("H100-PCIe", "H100 PCIe"),
        ("a100", "A100 80GB"),
        ("NVIDIA A100-SXM4-40GB", "A100 40GB"),
        ("a100-40g", "A100 40GB"),
        ("A10G", "A10G"),
        ("rtx4090", "4090"),
        ("NVIDIA RTX 6000 Ada Generation", "6000 Ada"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "PRO 6000"),
    ],
)
def test_gpus_as_people_name_them(typed, name):
    assert gpus.find(typed).name == name


def test_an_architecture_may_be_a_gpus_name(capsys):
    assert explain(capsys, "--arch", "H100") == explain(capsys, "--arch", "sm_90")
    with pytest.raises(SystemExit):
        main(["explain", "--arch", "h1000"])
    assert "Did you mean H100?" in capsys.readouterr().err
