"""Real RL frameworks, each in its own environment and process."""

import json
import os

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

from engine_harness import checkpoints, seeded_weights
from engine_harness.launch import find_python

_SIZE = checkpoints.TINY | {"num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 128}
_SIZES = {
    "dense": _SIZE | checkpoints.QWEN3 | {"tie_word_embeddings": True},
    "llama": _SIZE | checkpoints.LLAMA | {"head_dim": 64},
    "moe": _SIZE | checkpoints.QWEN3_MOE | {"num_experts_per_tok": 4, "norm_topk_prob": True},
}
# As Qwen's, these would change every log-probability if they applied.
_GENERATION_CONFIG = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.8}
_GENERATION_CONFIG |= {"repetition_penalty": 1.1, "presence_penalty": 1.5}


def _write_tokenizer(folder, size):
    from transformers import PreTrainedTokenizerFast

    qwens_own = ["\n", "<|im_end|>"]  # verl looks for these.
    seeded_weights.write_tokenizer(folder, size - len(qwens_own))
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, eos_token="w0", pad_token="w0")
    tokenizer.add_tokens(qwens_own)
    tokenizer.chat_template = "{% for each in messages %}{{ each.content }} {% endfor %}"
    tokenizer.save_pretrained(folder)


@pytest.fixture(scope="session")
def require():
    def require_environment(name):
        if find_python(name) is None:
            stop = pytest.fail if os.environ.get("CI") else pytest.skip
            stop(f"{name} is not installed; `make test` installs it")

    return require_environment


@pytest.fixture(scope="session")
def assert_audited():
    def check(process, framework, method, parameters):
        """Every hook fits, until `method` takes these parameters, of which the last is new."""
        status, report = process.call("audit", {})
        assert (status, list(report["engines"])) == (0, [framework])
        assert len(report["results"]) >= 6
        assert {fit["verdict"] for fit in report["results"]} == {"native match"}
        status, report = process.call("audit", {method: parameters})
        (broken,) = (fit for fit in report["results"] if fit["is_broken"])
        assert (status, broken["target"].replace(":", ".")) == (1, method)
        assert f"it also takes {parameters.split()[-1]}" in broken["detail"]

    return check


@pytest.fixture(scope="session")
def recipe(pytestconfig):
    """Finds the manual's block of code that holds some text."""
    blocks = (pytestconfig.rootpath / "docs" / "rl-frameworks.md").read_text().split("```")[1::2]
    return lambda text: next(block for block in blocks if text in block).partition("\n")[2]


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Folders, by kind. As in Qwen's, the tokenizer has fewer ids than the model."""
    folders = {}
    for kind, size in _SIZES.items():
        folder = checkpoints.write_qwen(tmp_path_factory.mktemp(kind), size, seed=0)
        _write_tokenizer(folder, size["vocab_size"] - 24)
        (folder / "generation_config.json").write_text(json.dumps(_GENERATION_CONFIG))
        folders[kind] = folder
    return folders
