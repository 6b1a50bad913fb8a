"""A client for one OpenAI-compatible server.

http.client follows no redirect and reads no proxy setting, so a key reaches the named host only.
"""

import contextlib
import http.client
import json
import math
import socket
import threading
import time
import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from kernel_routes import envs
from kernel_routes.compare.prompts import Prompt
from kernel_routes.errors import ConfigError, KernelRoutesError

TOP_TOKENS = 5
# Scoring holds a row of logits for every token, for which the engines reserve no memory.
MOST_SCORED_TOKENS = 1024
_CHARACTERS_A_TOKEN = 4
_MOST_REPLY_BYTES = 64 << 20
_MOST_STOPS = 4  # vLLM refuses more, and HumanEval has five.
_CONNECTIONS = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}


class ServerError(KernelRoutesError):
    """A server is out of reach, or gave a reply that cannot be used."""


@dataclass(frozen=True)
class Completion:
    tokens: list[str]
    # For each step, the likeliest tokens' log-probabilities, the chosen one's among them.
    likeliest: list[dict[str, float]]
    seconds: float
    ids: list[int] | None = None  # The prompt's and then these tokens', if the server gave them.


def _split_url(role: str, url: str) -> urllib.parse.SplitResult:
    """The errors leave the URL out, as it may hold a secret."""
    try:
        parts = urllib.parse.urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        is_valid = parts.scheme in _CONNECTIONS and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ConfigError(f"The {role}'s URL is not of the form http://HOST:PORT.")
    if "@" in parts.netloc or parts.query:
        variable = envs.api_key_variable(role)
        raise ConfigError(f"The {role}'s URL has a login or a query. Put a key in {variable}.")
    root = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return parts._replace(path=root.removesuffix("/v1"), fragment="")


def _error_text(body: bytes) -> str:
    with contextlib.suppress(ValueError, LookupError, AttributeError, TypeError):
        reply = json.loads(body)
        error = reply.get("error", reply)
        return str(error if isinstance(error, str) else error["message"])
    return body.decode(errors="replace")


@contextlib.contextmanager
def _deadline(link: http.client.HTTPConnection, seconds: float) -> Iterator[None]:
    """For the whole exchange. A socket's own timeout starts again with every byte."""
    started = time.monotonic()
    link.connect()
    connection = link.sock
    has_passed = threading.Event()

    def cut() -> None:
        has_passed.set()
        with contextlib.suppress(OSError):
            socket.socket.shutdown(connection, socket.SHUT_RDWR)  # Below any TLS layer.

    timer = threading.Timer(seconds - (time.monotonic() - started), cut)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if has_passed.is_set():
            raise TimeoutError


def _ids(reply: Any, count: int) -> list[int] | None:
    """The prompt's and the answer's token ids. Each engine puts a chat's in its own place."""
    choice = reply["choices"][0]
    prompt = choice.get("prompt_token_ids") or reply.get("prompt_token_ids")
    written = choice.get("token_ids") or choice.get("response_token_ids")
    return [*prompt, *written] if prompt and written and len(written) == count else None


def _steps(found: Any) -> list[tuple[str, Any, Any]]:
    """Each token, its log-probability and the likeliest tokens', from a chat or a completion."""
    if "tokens" in found:
        tokens = map(str, found["tokens"])
        return list(zip(tokens, found["token_logprobs"], found["top_logprobs"], strict=True))
    return [
        (str(s["token"]), s["logprob"], {top["token"]: top["logprob"] for top in s["top_logprobs"]})
        for s in found["content"]
    ]


def shifted(prompt: Prompt, written: Completion) -> tuple[Prompt, Completion]:
    """The same text behind one more token. It loses its end, so that it still fits the context."""
    if ids := written.ids:
        return prompt, replace(written, tokens=written.tokens[:-1], ids=[ids[0], *ids[:-1]])
    moved = f"\n{prompt}" if isinstance(prompt, str) else prompt  # That may be two tokens.
    return moved, replace(written, tokens=written.tokens[:-2])


class Server:
    def __init__(self, role: str, url: str, key: str | None, timeout: float) -> None:
        if key and not (key.isascii() and key.isprintable()):
            raise ConfigError(f"The {role}'s API key has a character that HTTP cannot carry.")
        self._address = _split_url(role, url)
        self._key = key
        self._timeout = timeout
        self.role = role
        self.url = self._address.geturl()
        self.model: str | None = None
        self.engine: str | None = None

    def _without_key(self, text: str) -> str:
        """Hides the key, also where a quoted reply or a redirect's address has escaped it."""
        if not self._key:
            return text
        escaped = repr(self._key)[1:-1], json.dumps(self._key)[1:-1]
        encoded = urllib.parse.quote(self._key), urllib.parse.quote_plus(self._key)
        for spelling in (*escaped, *encoded, self._key):
            text = text.replace(spelling, "[key]")
        return text

    def _error(self, problem: str, quoted: object = "") -> ServerError:
        detail = " ".join(self._without_key(str(quoted)).split())[:300]
        return ServerError(f"The {self.role} at {self.url} {problem} {detail}".rstrip())

    def _request(self, path: str, body: dict[str, Any] | None = None) -> Any:
        headers = {"Content-Type": "application/json"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        method, content = ("POST", json.dumps(body).encode()) if body else ("GET", None)
        connect = _CONNECTIONS[self._address.scheme]
        try:
            link = connect(self._address.netloc, timeout=self._timeout)
            with contextlib.closing(link), _deadline(link, self._timeout):
                link.request(method, self._address.path + path, content, headers)
                reply = link.getresponse()
                answer = reply.read(_MOST_REPLY_BYTES + 1)
        except TimeoutError:
            raise self._error(f"gave no answer in {self._timeout:g} s; see --timeout.") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise self._error("could not be reached:", error) from None
        if len(answer) > _MOST_REPLY_BYTES:
            raise self._error(f"answered {path} with over {_MOST_REPLY_BYTES >> 20} MiB.")
        if reply.status in (401, 403):
            variable = envs.api_key_variable(self.role)
            raise self._error(f"refused access (HTTP {reply.status}). Set {variable} to its key.")
        if 300 <= reply.status < 400:
            raise self._error("redirects, which is not followed, to", reply.getheader("Location"))
        if reply.status != 200:
            raise self._error(f"answered {path} with HTTP {reply.status}:", _error_text(answer))
        try:
            return json.loads(answer)
        except ValueError:
            raise self._error(f"answered {path} with no JSON:", _error_text(answer)) from None

    def choose_model(self, name: str | None) -> None:
        """The named model, or else the first that the server lists: adapters come after it."""
        reply = self._request("/v1/models")
        try:
            owners = {str(card["id"]): card.get("owned_by") for card in reply["data"]}
            model = name or next(iter(owners))
        except (LookupError, TypeError, StopIteration):
            raise self._error("lists no model:", reply) from None
        if model not in owners:
            raise self._error(f"does not serve {model!r}. It has:", ", ".join(owners))
        self.model = model
        self.engine = owners[model]
        if self.engine == "sglang" and self._sglang_lacks_tokenizer():
            raise self._error("has no tokenizer, which SGLang needs to list log-probabilities.")

    def _sglang_lacks_tokenizer(self) -> bool:
        try:
            return self._request("/server_info")["skip_tokenizer_init"] is True
        except (ServerError, LookupError, TypeError):  # A gateway may pass on /v1 alone.
            return False

    def _greedy(self, prompt: Prompt, max_tokens: int, **options: Any) -> Any:
        body = {"model": self.model, "max_tokens": max_tokens, "temperature": 0} | options
        if isinstance(prompt, dict):
            return self._request("/v1/chat/completions", body | prompt)
        return self._request("/v1/completions", body | {"prompt": prompt})

    def _logged(
        self, prompt: Prompt, max_tokens: int, last: int = 0, **switches: bool
    ) -> Completion:
        """Keeps the `last` so many steps, or with 0 all."""
        options: dict[str, Any] = {"logprobs": TOP_TOKENS}
        if isinstance(prompt, dict):
            options = {"logprobs": True, "top_logprobs": TOP_TOKENS}
        options |= {name: True for name, is_on in switches.items() if is_on}
        started = time.perf_counter()
        reply = self._greedy(prompt, max_tokens, **options)
        seconds = time.perf_counter() - started
        try:
            steps = _steps(reply["choices"][0]["logprobs"])[-last:]
            likeliest = [
                {name: float(value) for name, value in (top | {token: chosen}).items()}
                for token, chosen, top in steps
            ]
            ids = _ids(reply, len(steps))
        except (LookupError, TypeError, ValueError):
            raise self._error("gave no usable log-probabilities:", reply) from None
        if not all(math.isfinite(value) for step in likeliest for value in step.values()):
            raise self._error("gave a log-probability that is NaN or infinite.")
        return Completion([token for token, _, _ in steps], likeliest, seconds, ids)

    def complete(
        self, prompt: Prompt, max_tokens: int, *, as_ids: bool, with_ids: bool = False
    ) -> Completion:
        """`as_ids` has vLLM name tokens by id, which unlike their texts are all distinct."""
        return self._logged(
            prompt, max_tokens, return_tokens_as_token_ids=as_ids, return_token_ids=with_ids
        )

    def score(self, prompt: Prompt, written: Completion, *, as_ids: bool) -> Completion | None:
        """The same steps, in one prefill. None if these very tokens cannot be put to it."""
        given = written.tokens[:-1]
        count = len(written.tokens)
        whole: str | list[int]
        if written.ids:
            whole = written.ids[:-1]
            length = len(written.ids)
        elif isinstance(prompt, str):
            whole = prompt + "".join(given)
            length = len(whole) // _CHARACTERS_A_TOKEN
        else:
            return None
        if not given or length > MOST_SCORED_TOKENS:
            return None
        scored = self._logged(whole, 1, count, echo=True, return_tokens_as_token_ids=as_ids)
        # Text may be cut into other tokens the second time.
        is_same = len(scored.tokens) == count and (written.ids or scored.tokens[:-1] == given)
        return scored if is_same else None

    def text(self, prompt: str, max_tokens: int, stops: list[str]) -> str:
        reply = self._greedy(prompt, max_tokens, stop=stops[:_MOST_STOPS] or None)
        with contextlib.suppress(LookupError, TypeError):
            text = reply["choices"][0]["text"]
            if isinstance(text, str):
                return min((text.partition(stop)[0] for stop in stops), key=len, default=text)
        raise self._error("gave no text:", reply)
