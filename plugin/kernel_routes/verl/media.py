"""Refuses images, video and audio. verl would only log each failed rollout, and go on."""

from typing import Any

from kernel_routes.transformers import towers


def _is_text(message: Any) -> bool:
    content = message.get("content")
    return not isinstance(content, list) or all(part["type"] == "text" for part in content)


def check_rows(dataset: Any, rows: Any) -> None:
    """`dataset` is verl's, which names the columns of the Hugging Face dataset `rows`."""
    for column in (dataset.image_key, dataset.video_key, dataset.audio_key):
        if column in rows.column_names and any(rows[column]):
            raise towers.image_refusal(f"the dataset's column {column!r}")
    if dataset.prompt_key not in rows.column_names:  # A subclass makes its prompts later.
        return
    for prompt in rows[dataset.prompt_key]:
        if isinstance(prompt, list) and not all(map(_is_text, prompt)):
            raise towers.image_refusal(f"the dataset's column {dataset.prompt_key!r}")


def check_batch(batch: Any) -> None:
    from verl.utils.model import extract_multi_modal_inputs

    towers.refuse_images(extract_multi_modal_inputs(batch.get("multi_modal_inputs", [])))
