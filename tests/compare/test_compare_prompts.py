import pytest

from kernel_routes.compare import prompts
from kernel_routes.errors import ConfigError


@pytest.fixture
def read(tmp_path):
    def read_file(name, content):
        (tmp_path / name).write_bytes(content)
        return prompts.read(tmp_path / name)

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
    ],
)
def test_a_bad_file_is_named_with_its_line(read, name, content, message):
    with pytest.raises(ConfigError, match=message):
        read(name, content)
