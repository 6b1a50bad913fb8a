"""Real RL frameworks, each in its own environment and process."""

import json
import os
import string

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

from engine_harness import checkpoints, hybrid_checkpoints, seeded_weights
from engine_harness.launch import find_python

_SIZE = checkpoints.TINY | {"num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 128}
_SIZES = {
    "dense": _SIZE | checkpoints.QWEN3 | {"tie_word_embeddings": True},
    "llama": _SIZE | checkpoints.LLAMA | {"head_dim": 64},
    "moe": _SIZE | checkpoints.QWEN3_MOE | {"num_experts_per_tok": 4, "norm_topk_prob": True},
}
_HYBRIDS = {
    "qwen3_5_text": {"in_wrapper": True, "tie_word_embeddings": True},
    "qwen3_5_moe_text": {"in_wrapper": True},
    "qwen3_next": {},
    "glm4_moe": {},
}
_PLACEHOLDERS = {  # By their names in a wrapper's config.
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_CHAT_TEMPLATE = (
    "{% for each in messages %}{% if each.content is string %}{{ each.content }} {% else %}"
    "{% for part in each.content %}{{ part.text or '<|image_pad|>' }} {% endfor %}"
    "{% endif %}{% endfor %}"
)
# As Qwen's, these would change every log-probability if they applied.
_GENERATION_CONFIG = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.8}
_GENERATION_CONFIG |= {"repetition_penalty": 1.1, "presence_penalty": 1.5}


def _write_tokenizer(folder, size, *, in_wrapper):
    from transformers import PreTrainedTokenizerFast

    # verl looks for these.
    qwens_own = ["\n", "<|im_end|>", "<|user|>", "<|observation|>", *_PLACEHOLDERS.values()]
    if in_wrapper:  # Transformers then loads Qwen's own class, which finds no whole words.
        qwens_own += string.ascii_letters + string.digits
    seeded_weights.write_tokenizer(folder, size - len(qwens_own))
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, eos_token="w0", pad_token="w0")
    tokenizer.add_tokens(qwens_own)
    tokenizer.chat_template = _CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    return tokenizer


def _write_processor(folder, tokenizer):
    """By hand, since its classes need torchvision, which only the frameworks have."""
    usual = {"processor_class": "Qwen3VLProcessor", "patch_size": 16, "merge_size": 2}
    config = json.loads((folder / "config.json").read_text())
    config |= {name: tokenizer.vocab[token] for name, token in _PLACEHOLDERS.items()}
    files = {
        "config": config,
        "preprocessor_config": usual | {"image_processor_type": "Qwen2VLImageProcessor"},
        "video_preprocessor_config": usual | {"video_processor_type": "Qwen3VLVideoProcessor"},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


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
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in _SIZES | _HYBRIDS}
    for kind, size in _SIZES.items():
        checkpoints.write_qwen(folders[kind], size, seed=0)
    for family, options in _HYBRIDS.items():
        hybrid_checkpoints.write(folders[family], family, **options)
    for kind, folder in folders.items():
        in_wrapper = "in_wrapper" in _HYBRIDS.get(kind, ())
        tokenizer = _write_tokenizer(folder, _SIZE["vocab_size"] - 24, in_wrapper=in_wrapper)
        if in_wrapper:
            _write_processor(folder, tokenizer)
        (folder / "generation_config.json").write_text(json.dumps(_GENERATION_CONFIG))
    return folders
