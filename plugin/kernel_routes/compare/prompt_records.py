"""Finds the prompt in one record of a data set: a JSON value, or a row of a table."""

from collections.abc import Mapping, Sequence
from typing import Any

from kernel_routes.compare.prompts import Chat, Prompt
from kernel_routes.errors import ConfigError

_WHOLE = ("messages", "prompt", "prompt_token_ids", "input_ids")
_OPENINGS = ("system", "instruction", "context")
_BODIES = ("text", "question", "input")
FIELDS = (*_WHOLE, *_OPENINGS, *_BODIES)
_NEVER_SENT = frozenset(
    {"output", "answer", "response", "completion", "solution", "target", "label"}
    | {"id", "category", "source", "dataset"}
)


def normal(field: str) -> str:
    return field.strip().lower()


def is_chat(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(m, dict) and "role" in m for m in value)


def _chat(messages: list[dict[str, Any]], tools: object) -> Chat:
    if messages[-1]["role"] == "assistant":  # A training file's answer.
        messages = messages[:-1]
    if not messages:
        raise ConfigError("the chat has only an answer")
    for parts in (m["content"] for m in messages if isinstance(m.get("content"), list)):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
            raise ConfigError("the chat has a part that is not text")
    return {"messages": messages} | ({"tools": tools} if tools else {})


def _joined(record: Mapping[str, Any], fields: Sequence[str]) -> object:
    values = [record[name] for name in fields if name in record]
    if len(values) > 1 and all(isinstance(value, str) for value in values):
        return "\n\n".join(values)
    return values[0] if len(values) == 1 else None


def _is_prose(value: object) -> bool:
    """Not an id or a tag. Some scripts have no spaces."""
    return isinstance(value, str) and (len(value.split()) > 1 or not value.isascii())


def _usual_fields(record: Mapping[str, Any]) -> list[str]:
    """Raises where a part of the prompt might be left out."""
    whole = [name for name in _WHOLE if name in record]
    openings = [name for name in _OPENINGS if name in record]
    bodies = [name for name in _BODIES if name in record]
    fields = whole[:1] or [*openings, *bodies[:1]]
    others = [n for n in record if n not in _NEVER_SENT and _is_prose(record[n])]
    sent = _joined(record, fields)
    if isinstance(sent, str):
        suspects = dict.fromkeys([*openings, *bodies, *(() if whole else others)])
        if left := [n for n in suspects if n not in fields and str(record[n]) not in sent]:
            raise ConfigError(
                f"the prompt may be any of {', '.join([*fields, *left])}, or several. "
                f"Name them in order, as in --prompt-fields {','.join([*left, *fields])}"
            )
    return fields


def prompt_of(record: object, fields: Sequence[str] = ()) -> Prompt:
    """`fields` are the user's choice, joined in their order."""
    tools = None
    if isinstance(record, dict):
        named = {normal(name): value for name, value in record.items()}
        if missing := [name for name in fields if name not in named]:
            raise ConfigError(f"there is no {missing[0]}, only {', '.join(named)}")
        filled = {name: value for name, value in named.items() if value}
        record = _joined(filled, fields or _usual_fields(filled))
        tools = filled.get("tools")
    if isinstance(record, str) and record.strip():
        return record
    if isinstance(record, list) and record:
        if is_chat(record):
            return _chat(record, tools)
        if all(type(token) is int and token >= 0 for token in record):
            return record
    raise ConfigError(
        "expected a string, a list of token ids or a chat, alone or under "
        f"{', '.join(fields or FIELDS)}. --prompt-fields names other fields"
    )
