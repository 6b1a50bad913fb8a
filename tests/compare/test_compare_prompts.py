import json

import pytest

from kernel_routes.compare import prompt_file
from kernel_routes.errors import ConfigError


@pytest.fixture
def read(tmp_path):
    def read_file(name, content, *fields):
        (tmp_path / name).write_bytes(content)
        return prompt_file.read(tmp_path / name, fields)

    return read_file


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", "\nVögel\n \t\n  two\u2028parts"),
        ("p.jsonl", '"Vögel"\n\n{"id": 1, "question": "  two\u2028parts"}\n\n'),
        ("p.txt", '{"prompt": "Vögel"}\n\ufeff{"text": "  two\u2028parts"}\n'),
        ("p.json", '[\n  "Vögel",\n  {"prompt": "  two\u2028parts"}\n]\n'),
    ],
)
def test_files_as_people_save_them(read, name, text, newline, encoding):
    content = text.replace("\n", newline).encode(encoding)
    assert read(name, content) == ["Vögel", "  two\u2028parts"]


def test_token_ids(read):
    assert read("p.jsonl", b'[0, 7]\n{"input_ids": [5]}') == [[0, 7], [5]]
    assert read("one.jsonl", b"[0, 7]") == [[0, 7]]


def test_text_that_only_starts_like_json_is_text(read):
    assert read("p.txt", b'{"city": [\n42') == ['{"city": [', "42"]


def test_every_part_of_a_record_is_sent_and_no_answer(read):
    records = [
        {"instruction": "Add these.", "input": "2, 3", "output": "It is 5."},
        {"instruction": "Name a tree.", "input": "", "output": "An oak."},
        {"input": "Who left?", "context": "Ann left at six.", "_id": "7f3a"},
        {"prompt": "Q: Who left?", "question": "Who left?", "test": "assert True"},
    ]
    assert read("p.json", json.dumps(records).encode()) == [
        "Add these.\n\n2, 3",
        "Name a tree.",
        "Ann left at six.\n\nWho left?",
        "Q: Who left?",
    ]
    one = json.dumps({"Passage": "It rained.", "question": "Why?"}, indent=2).encode()
    assert read("p.json", one, "passage", "Question") == ["It rained.\n\nWhy?"]
    with pytest.raises(ConfigError, match="there is no story, only passage, question"):
        read("p.json", one, "story")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.csv", 'id,prompt\n1,"Dear all,\nhello"\n2,Two words\n'),
        ("p.csv", '\ufeff"ID";" Prompt ";\r\n1;"Dear all,\nhello";\r\n;;\r\n2;Two words;\r\n'),
        ("p.txt", 'id\tprompt\n1\t"Dear all,\nhello"\n2\tTwo words'),
        ("p.csv", 'id, prompt\n1, "Dear all,\nhello"\n2, Two words'),
        ("p.csv", ',text\n0,"Dear all,\nhello"\n1,Two words'),
    ],
)
def test_tables(read, name, content):
    assert read(name, content.encode()) == ["Dear all,\nhello", "Two words"]


def test_a_chat_is_kept_whole_but_for_its_answer(read):
    asked = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    answered = [*asked, {"role": "assistant", "content": "Because."}]
    for record in ({"messages": asked}, {"messages": answered}, asked):
        assert read("p.jsonl", json.dumps(record).encode()) == [{"messages": asked}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", b"\xef\xbb\xbf \r\n", "has no prompts"),
        ("p.txt", "one\nVögel".encode("cp1252"), "line 2: not UTF-8"),
        ("p.txt", b"PK\3\4\0\0", "is not text"),
        ("p.jsonl", b'"one"\n\n{"prompt": "cut', "line 3: not JSON"),
        ("p.jsonl", b'{"title": "one"}', "line 1: expected a string"),
        ("p.jsonl", b"[1, -2]", "line 1: expected a string"),
        ("p.json", b'["one", null]', "item 2: expected a string"),
        ("p.json", b"[" * 10**5, "line 1: not JSON"),
        ("p.jsonl", b'{"passage": "It rained.", "question": "Why?"}', "fields passage,question"),
        ("p.jsonl", b'{"prompt": "Why?", "context": "It rained."}', "fields context,prompt"),
        ("p.jsonl", b'{"text": "It rained.", "question": "Why?"}', "any of text, question"),
        ("p.jsonl", b'[{"role": "user", "content": [{"type": "image_url"}]}]', "not text"),
        ("p.csv", b"id,title\n1,one", "line 1: expected a header"),
        ("p.csv", b"id,prompt\n1,one\n2,Dear all, hello", "line 3: a cell has no heading"),
        ("p.csv", b'id,prompt\n1,"one\n2,two', "line 2: not CSV"),
        ("p.csv", b"prompt,Prompt\none,two", "two columns are called prompt"),
        ("p.csv", b"id,prompt\n", "has no prompts"),
    ],
)
def test_a_bad_file_is_named_with_its_line(read, name, content, message):
    with pytest.raises(ConfigError, match=message):
        read(name, content)
