"""The small trained model of the demo, the tests and the benchmarks."""

from pathlib import Path

from huggingface_hub import hf_hub_download

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
# By name, since a mirror of the hub may serve files and no listings.
_FILES = "config.json generation_config.json tokenizer.json tokenizer_config.json model.safetensors"


def download() -> Path:
    (folder,) = {Path(hf_hub_download(NAME, file)).parent for file in _FILES.split()}
    return folder
