import itertools
import json
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from urllib.parse import urlencode

import pytest

KEY = "sk-made-up-for-this-test"


def drifting(step):
    """A shift that grows with each pass over the 16 prompts, after the one warm-up request."""
    calls = itertools.count(-1)
    return lambda: step * (next(calls) // 16)


def from_request(number, fault):
    calls = itertools.count(1)
    return lambda body: fault() if next(calls) >= number else None


@pytest.mark.parametrize(
    ("candidate", "flags", "status", "reason"),
    [
        ({}, ["--exact"], 0, "Admitted. Every token and log-probability is equal"),
        ({"shift": 1e-7}, ["--exact"], 1, "Rejected. The baseline repeats its bits"),
        ({"shift": 0.1}, [], 0, "Admitted. The mean gap is 0.1,"),
        ({"shift": 0.2}, [], 1, "Rejected. The mean gap is 0.2,"),
        ({"shift": 0.2}, ["--tolerance=0.3"], 0, "limit of 0.3"),
        ({"words": "bacde"}, [], 1, "candidate: prompt 1, token 1, 'b' in place of 'a'"),
    ],
)
def test_verdicts(stub, compare, candidate, flags, status, reason):
    found = compare(stub(), stub(**candidate), *flags)
    assert found.status == status
    assert reason in found.out


def test_the_baselines_noise_widens_the_limit(stub, compare):
    assert compare(stub(shift=drifting(0.1)), stub(shift=0.3)).status == 0
    assert compare(stub(shift=drifting(0.1)), stub(shift=0.5)).status == 1


def test_exact_cannot_tell_on_a_noisy_baseline(stub, compare):
    found = compare(stub(shift=drifting(1e-6)), stub(), "--exact")
    assert found.status == 2
    assert "Undecided. The baseline does not repeat its own bits" in found.out


def test_json_is_the_saved_file_without_the_completions(stub, compare):
    found = compare(stub(), stub(shift=0.25), "--json")
    summary = json.loads(found.out)
    assert summary == {
        k: v for k, v in found.saved.items() if k not in ("completions", "task_runs")
    }
    assert summary["verdict"] == "rejected"
    assert list(summary["agreement"]) == ["baseline again", "baseline, 1 at a time", "candidate"]
    measured = summary["agreement"]["candidate"]
    assert (measured["matching_tokens"], measured["mean_gap"]) == (64, 0.25)
    assert summary["ms_per_token"]["candidate"] > 0


def test_both_get_the_users_prompts_greedily(stub, compare):
    Path("p.jsonl").write_bytes(b'\xef\xbb\xbf{"prompt": "one"}\r\n\r\n[3, 4]\r\n')
    servers = stub(), stub()
    assert compare(*servers, "--prompts=p.jsonl", "--max-tokens=8").status == 0
    for server in servers:
        sent = {(str(body["prompt"]), body["temperature"]) for body in server.requests}
        assert sent == {("one", 0), ("[3, 4]", 0)}


def test_a_chat_is_sent_as_a_chat(stub, compare):
    messages = [{"role": "user", "content": "Why?"}]
    Path("p.jsonl").write_text(json.dumps({"messages": messages}))
    candidate = stub(shift=0.5)
    assert compare(stub(), candidate, "--prompts=p.jsonl").status == 1
    assert candidate.requests[-1]["messages"] == messages


def test_a_huge_prompt_file_is_refused_by_its_size(stub, compare):
    with open("p.txt", "wb") as file:
        file.truncate(5 << 30)
    found = compare(stub(), stub(), "--prompts=p.txt")
    assert (found.status, found.err) == (2, "kernel-routes: p.txt is over the limit of 64 MiB.\n")


def test_requests_are_in_flight_together(stub, compare):
    together = threading.Barrier(8, timeout=20)

    def meet():
        together.wait()

    assert compare(stub(), stub(fault=from_request(2, meet)), "--concurrency=8").status == 0


@pytest.mark.parametrize(("owner", "as_ids"), [("vllm", True), ("sglang", False)])
def test_token_ids_are_asked_for_only_if_both_can_give_them(stub, compare, owner, as_ids):
    baseline = stub(owner="vllm")
    compare(baseline, stub(owner=owner))
    assert {"return_tokens_as_token_ids" in body for body in baseline.requests} == {as_ids}


def test_different_models_need_consent(stub, compare):
    baseline, candidate = stub(), stub(models=["other", "adapter"])
    found = compare(baseline, candidate)
    assert (found.status, baseline.requests) == (2, [])
    assert "different models: 'm' and 'other'" in found.out
    assert "not serve 'm'. It has: other, adapter" in compare(baseline, candidate, "--model=m").out
    assert compare(baseline, candidate, "--candidate-model=adapter").status == 0
    assert {body["model"] for body in candidate.requests} == {"adapter"}


def test_one_server_given_twice_is_pointed_out(stub, compare):
    server = stub()
    assert "both URLs are the same" in compare(server, f"{server.url}/v1").err


@pytest.mark.parametrize("form", ["{}/", "{}/v1/", "{}/v1/completions", " {}/v1/chat/completions"])
def test_urls_as_people_paste_them(stub, compare, form):
    assert compare(stub().url.removeprefix("http://"), form.format(stub().url)).status == 0


NAN = {"tokens": ["a"], "token_logprobs": [float("nan")], "top_logprobs": [{}]}


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ((400, {"error": {"message": "too long"}}), "HTTP 400: too long"),
        ((500, {"message": "out of memory"}), "HTTP 500: out of memory"),
        ((502, b"<h1>Bad\ngateway</h1>\x1b[2J"), r"HTTP 502: <h1>Bad gateway</h1>\x1b[2J"),
        ((401, {}), "Set CANDIDATE_API_KEY"),
        ((200, b"hello"), "no JSON: hello"),
        ((200, {"choices": [{"logprobs": None}]}), "no usable log-probabilities"),
        ((200, {"choices": [{"logprobs": NAN}]}), "NaN or infinite"),
    ],
)
def test_a_bad_reply_is_named_and_the_results_so_far_are_kept(stub, compare, reply, reason):
    candidate = stub(fault=from_request(5, lambda: reply))
    found = compare(stub(), candidate, "--concurrency=1")
    assert found.status == 2
    assert f"The candidate at {candidate.url}" in found.out
    assert reason in found.out
    assert [len(run) for run in found.saved["completions"].values()] == [16, 16, 16, 3]


@pytest.mark.parametrize(
    ("candidate", "reason"),
    [
        ({"models": []}, "lists no model"),
        (
            {"owner": "sglang", "pages": {"/server_info": (200, {"skip_tokenizer_init": True})}},
            "has no tokenizer",
        ),
        ({"fault": lambda body: (500, {})}, "HTTP 500"),
    ],
)
def test_an_unusable_candidate_is_found_before_the_baselines_runs(stub, compare, candidate, reason):
    found = compare(stub(), stub(**candidate))
    assert (found.status, found.saved["completions"]) == (2, {})
    assert reason in found.out


def test_a_timeout(stub, compare):
    done = threading.Event()
    found = compare(
        stub(), stub(fault=from_request(2, lambda: done.wait(30) and None)), "--timeout=1"
    )
    done.set()
    assert found.status == 2
    assert "no answer in 1 s" in found.out
    assert len(found.saved["completions"]["baseline"]) == 16


def test_a_reply_that_trickles_does_not_outlast_the_timeout(stub, compare):
    found = compare(stub(), stub(fault=lambda body: (206, b"{")), "--timeout=0.5")
    assert found.status == 2
    assert "no answer in 0.5 s" in found.out


def test_a_closed_port(stub, compare):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        found = compare(stub(), f"127.0.0.1:{held.getsockname()[1]}")
    assert found.status == 2
    assert "could not be reached" in found.out


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_keeps_the_results(stub, tmp_path, ending):
    def interrupt():
        process.send_signal(ending)
        process.wait(30)

    urls = stub().url, stub(fault=from_request(4, interrupt)).url
    # A shell's background job inherits an ignored SIGINT.
    script = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "import kernel_routes.cli as cli; raise SystemExit(cli.main())"
    )
    flags = ["--concurrency=1", "--tolerance=1", f"--output={tmp_path}/kept.json"]
    process = subprocess.Popen([sys.executable, "-c", script, "compare", *urls, *flags])
    assert process.wait(30) == 2
    saved = json.loads((tmp_path / "kept.json").read_text())
    assert saved["reason"] == "The comparison was interrupted."
    assert len(saved["completions"]["baseline"]) == 16


@pytest.mark.parametrize("roles", [(), ("BASELINE",), ("CANDIDATE",), ("BASELINE", "CANDIDATE")])
def test_each_server_gets_its_own_key_and_no_other(stub, compare, monkeypatch, roles):
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}-ambient")
    for role in roles:
        monkeypatch.setenv(f"{role}_API_KEY", f"{KEY}-{role}\r\n")
    servers = {"BASELINE": stub(), "CANDIDATE": stub()}
    found = compare(*servers.values())
    assert found.status == 0
    for role, server in servers.items():
        assert server.keys == {f"Bearer {KEY}-{role}" if role in roles else None}
    assert KEY not in str(found)


@pytest.mark.parametrize("is_redirect", [False, True])
def test_a_key_that_comes_back_escaped_is_hidden(stub, compare, monkeypatch, is_redirect):
    key = f"{KEY}/+\\="
    monkeypatch.setenv("CANDIDATE_API_KEY", key)
    reply = (307, f"/login?{urlencode({'key': key})}") if is_redirect else (200, {"sent": key})
    found = compare(stub(), stub(pages={"/v1/models": reply}))
    assert "[key]" in found.out
    assert KEY not in str(found)


@pytest.mark.parametrize("status", [200, 401, 500])
@pytest.mark.parametrize("padding", [0, 290])  # The second lays the key across the message's cut.
def test_a_key_that_the_server_echoes_is_hidden(stub, compare, monkeypatch, status, padding):
    monkeypatch.setenv("CANDIDATE_API_KEY", KEY)
    found = compare(stub(), stub(fault=lambda body: (status, {"error": "x" * padding + KEY})))
    assert found.status == 2
    assert KEY[:7] not in str(found)


def test_a_key_that_http_cannot_carry_is_not_shown(stub, compare, monkeypatch):
    monkeypatch.setenv("BASELINE_API_KEY", f"{KEY}\nmore")
    found = compare(stub(), stub())
    assert "API key has a character" in found.err
    assert KEY not in str(found)


@pytest.mark.parametrize("form", ["http://user:{key}@{host}", "http://{host}/?key={key}"])
def test_a_key_in_a_url_is_refused_and_not_shown(stub, compare, form):
    found = compare(stub(), form.format(key=KEY, host=stub().url.removeprefix("http://")))
    assert "Put a key in CANDIDATE_API_KEY" in found.err
    assert KEY not in str(found)


def test_a_redirect_is_not_followed(stub, compare, monkeypatch):
    monkeypatch.setenv("CANDIDATE_API_KEY", KEY)
    elsewhere = stub()
    found = compare(stub(), stub(pages={"/v1/models": (307, f"{elsewhere.url}/v1/models")}))
    assert (found.status, elsewhere.keys) == (2, set())
    assert "redirects" in found.out


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--concurrency=0", "--concurrency must be above 0"),
        ("--tolerance=nan", "--tolerance must be above 0"),
        ("--allow-code", "Name at least one task"),
        ("--prompts=missing.txt", "Cannot read missing.txt"),
        ("--output=no/folder.json", "Cannot write no/folder.json"),
        ("--output=earlier.json", "earlier.json exists"),
    ],
)
def test_bad_options_stop_it_before_any_request(stub, compare, flag, message):
    Path("earlier.json").write_text("kept")
    baseline = stub()
    found = compare(baseline, stub(), flag)
    assert (found.status, baseline.keys) == (2, set())
    assert message in found.err
    assert Path("earlier.json").read_text() == "kept"
