"""Every variable that the plugin reads. No other module touches os.environ."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from kernel_routes.errors import ConfigError
from kernel_routes.text import suggestion

T = TypeVar("T")
Environment = Mapping[str, str]

PREFIX = "KERNEL_ROUTES"
_ON = ("1", "true", "on", "yes")
_OFF = ("0", "false", "off", "no", "none")
TILED_KERNELS = ("linear", "down", "mix")
TILE_ROW_COUNTS = (16, 32, 48, 64)
_FORCEABLE = ("sm_80", "sm_86", "sm_89")  # Every GPU from sm_80 on has their instructions.
TRANSPORTS = ("auto", "b12x", "ipc")


def unquoted(text: str, *, may_have_comment: bool = True) -> str:
    """A value as a shell would set it. `docker run --env-file` passes quotes and comments on."""
    text = text.strip()
    if quoted := re.fullmatch(r"""(["'])(.*?)\1(\s+#.*)?""", text):
        return quoted[2].strip()
    return re.split(r"(?:^|\s)#", text)[0].strip() if may_have_comment else text


@dataclass(frozen=True)
class Variable(Generic[T]):
    name: str
    parse: Callable[[str], T]
    default: str
    help: str
    # Whether the value can change what an engine compiles.
    in_compile_key: bool = True
    is_path: bool = False  # So it may hold a #.

    def text(self, environment: Environment | None = None) -> str:
        text = _or_process(environment).get(self.name)
        if not text:
            return self.default
        return unquoted(text, may_have_comment=not self.is_path) or self.default

    def stamp(self) -> object:
        """Changes when the text does. os.environ takes a microsecond to miss a name."""
        encoded = getattr(os.environ, "_data", None)
        return self.text() if encoded is None else encoded.get(self.name.encode())

    def is_set(self, environment: Environment | None = None) -> bool:
        return self.text(environment).lower() not in _OFF

    def get(self, environment: Environment | None = None) -> T:
        text = self.text(environment)
        try:
            return self.parse(text)
        except ValueError as error:
            raise ConfigError(f"{self.name}={text!r}: {error}") from None


@dataclass(frozen=True)
class MemoryBound:
    """A number of bytes, or a share of some memory that its variable names."""

    nbytes: int | None = None
    share: float | None = None


class TileSize(NamedTuple):
    rows: int
    tokens: int
    stages: int


def _or_process(environment: Environment | None) -> Environment:
    return os.environ if environment is None else environment


def _parse_switch(text: str) -> bool:
    if text.lower() not in _ON + _OFF:
        raise ValueError(f"not on or off. {suggestion(text.lower(), _ON + _OFF)}")
    return text.lower() in _ON


def _parse_switch_or_auto(text: str) -> bool | None:
    return None if text.lower() == "auto" else _parse_switch(text)


def _parse_transport(text: str) -> str:
    if text.lower() not in TRANSPORTS:
        raise ValueError(f"no such transport. {suggestion(text.lower(), TRANSPORTS)}")
    return text.lower()


def _parse_list(text: str) -> tuple[str, ...]:
    return tuple(item for item in re.split(r"[,\s]+", text) if item)


def _parse_routes(text: str) -> tuple[str, ...]:
    if text.lower() in _OFF:
        return ()
    items = _parse_list(text.lower().replace("_", "-"))
    return tuple("auto" if item in _ON else item for item in items)


def _parse_memory(text: str) -> MemoryBound | None:
    text = text.lower()
    if text == "auto":
        return None
    if text.isdecimal():
        return MemoryBound(nbytes=int(text))
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(?:(%)|b|([kmgt])(i?)b?)", text)
    if match is None or (match[2] and float(match[1]) > 100):
        raise ValueError("expected auto, a size such as 8GiB or 500MB, or a share up to 100%.")
    number = float(match[1])
    percent = match[2]
    prefix = match[3]
    binary = match[4]
    if percent:
        return MemoryBound(share=number / 100)
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return MemoryBound(nbytes=int(number * (1024 if binary else 1000) ** power))


def _parse_count(text: str, least: int = 1) -> int:
    if not text.isdecimal() or int(text) < least:
        raise ValueError(f"expected a whole number from {least}.")
    return int(text)


def _parse_seconds(text: str) -> float:
    match = re.fullmatch(r"(\d{1,9}\.?\d*|\.\d+)\s*s?", text.lower())
    if match is None or float(match[1]) == 0:
        raise ValueError("expected a positive number of seconds.")
    return float(match[1])


def parse_tile_size(text: str) -> TileSize:
    match = re.fullmatch(r"(\d+)x(8|16|32)x([1-8])", text.strip().lower())
    if match is None or int(match[1]) not in TILE_ROW_COUNTS:
        raise ValueError(
            f"the tile {text!r} is not ROWSxTOKENSxSTAGES, such as 16x8x4: 16, 32, 48 or 64 rows, "
            "8, 16 or 32 tokens, and 1 to 8 stages."
        )
    return TileSize(*map(int, match.groups()))


@functools.lru_cache(maxsize=16)  # It is read at every launch.
def _parse_tiles(text: str) -> Mapping[tuple[str, int] | None, TileSize]:
    """By kernel and tokens, or by None for an entry that names no kernel."""
    sizes: dict[tuple[str, int] | None, TileSize] = {}
    text = re.sub(r"\s*=\s*|(?<=\d)\s*x\s*", lambda match: match[0].strip(), text.lower())
    for item in _parse_list(text):
        if item in ("auto", *_OFF):
            continue
        kernel, is_named, size_text = item.rpartition("=")
        if is_named and kernel not in TILED_KERNELS:
            raise ValueError(f"no kernel is called {kernel!r}. {suggestion(kernel, TILED_KERNELS)}")
        size = parse_tile_size(size_text)
        key = (kernel, size.tokens) if is_named else None
        if sizes.setdefault(key, size) != size:
            raise ValueError(f"{item!r} contradicts an earlier entry.")
    return sizes


def _parse_cache_dir(text: str) -> Path | None:
    if text.lower() in _OFF:
        return None
    if text.lower() in ("auto", *_ON):
        root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        return Path(root, "kernel-routes")
    return Path(os.path.expanduser(text))


def _parse_folder(text: str) -> Path | None:
    if text.lower() in _ON:
        raise ValueError("expected the path of a folder, or off.")
    return None if text.lower() in _OFF else Path(os.path.expanduser(text))


def _parse_arch(text: str) -> int | None:
    if text.lower() not in (*_OFF, *_FORCEABLE):
        raise ValueError(f"expected off, or one of {', '.join(_FORCEABLE)}.")
    return None if text.lower() in _OFF else int(text[-2:])


ROUTES = Variable(
    PREFIX,
    _parse_routes,
    default="off",
    help="The routes to turn on: names, `auto`, and `-name` to leave one out.",
)
MAX_EXTRA_MEMORY = Variable(
    f"{PREFIX}_MAX_EXTRA_MEMORY",
    _parse_memory,
    default="auto",
    help="The most memory, on each rank, that packed copies of weights may take.",
)
MAX_KV_HOST_MEMORY = Variable(
    f"{PREFIX}_MAX_KV_HOST_MEMORY",
    _parse_memory,
    default="auto",
    help="The most host memory, on each rank, that packed-kv's overflow may pin.",
    in_compile_key=False,
)
KEEP_ORIGINAL = Variable(
    f"{PREFIX}_KEEP_ORIGINAL",
    _parse_switch_or_auto,
    default="auto",
    help="Whether packed-linear keeps the unpacked weights beside the packed ones.",
)
TILE = Variable(
    f"{PREFIX}_TILE",
    _parse_tiles,
    default="auto",
    help="Tiles to use in place of the table's. They change speed, and never a bit.",
)
CALIBRATE = Variable(
    f"{PREFIX}_CALIBRATE",
    _parse_switch_or_auto,
    default="auto",
    help="Whether start-up times the packed routes for `auto`. By default, on unmeasured GPUs.",
)
SELF_CHECK = Variable(
    f"{PREFIX}_SELF_CHECK",
    _parse_switch_or_auto,
    default="auto",
    help="Whether start-up checks the kernels and each weight that it frees. By default, on GPUs.",
)
GATHER_MAX_TOKENS = Variable(
    f"{PREFIX}_GATHER_MAX_TOKENS",
    _parse_count,
    default="8",
    help="The most rows that gather takes from the standard collective.",
)
GATHER_TIMEOUT = Variable(
    f"{PREFIX}_GATHER_TIMEOUT",
    _parse_seconds,
    default="600",
    help="Seconds that the IPC gather waits for a rank, which may still be compiling.",
)
GATHER_TRANSPORT = Variable(
    f"{PREFIX}_GATHER_TRANSPORT",
    _parse_transport,
    default="auto",
    help="The one transport that gather may use: `b12x` or `ipc`. `auto` tries them in turn.",
)
CACHE_DIR = Variable(
    f"{PREFIX}_CACHE_DIR",
    _parse_cache_dir,
    default="auto",
    help="Where compiled kernels and calibration's timings are kept, or `off`.",
    in_compile_key=False,
    is_path=True,
)
RECORD = Variable(
    f"{PREFIX}_RECORD",
    _parse_folder,
    default="off",
    help="A Trace folder into which the engine's first calls are recorded, or `off`.",
    in_compile_key=False,
    is_path=True,
)
FINGERPRINTS = Variable(
    f"{PREFIX}_FINGERPRINTS",
    _parse_folder,
    default="off",
    help="A folder in which on-policy keeps each op's fingerprints for first_difference, or `off`.",
    in_compile_key=False,
    is_path=True,
)
FORCE_ARCH = Variable(
    f"{PREFIX}_FORCE_ARCH",
    _parse_arch,
    default="off",
    help="Has the GPU take the kernels and limits of `sm_80`, `sm_86` or `sm_89`, to test them.",
)
# The spellings of 1Cat-vLLM, the V100 fork, for the aux-gemv routes.
FORK_GEMV, FORK_FUSED, FORK_FP13 = FORK_SWITCHES = tuple(
    Variable(f"VLLM_SM70_DSV4_{name}", _parse_switch, default="0", help=text)
    for name, text in (
        ("FP16_GEMV", "Turns on aux-gemv-split."),
        ("FUSED_FP16_AUX_GEMV", "With the former, turns on aux-gemv-exact instead."),
        ("FP13_GEMV", "Turns on aux-gemv-fp13."),
    )
)
# The spellings of the vLLM fork that gathers through B12X.
USE_B12X = Variable("VLLM_USE_B12X_DCP_A2A", _parse_switch, default="0", help="Turns on gather.")
DCP_MAX_TOKENS = Variable(
    "VLLM_DCP_A2A_MAX_TOKENS",
    functools.partial(_parse_count, least=0),
    default="0",
    help="A second cap on gather's rows; 0 is none.",
)
ROUTE_SWITCHES = (*FORK_SWITCHES, USE_B12X)
_OURS = (
    ROUTES,
    MAX_EXTRA_MEMORY,
    MAX_KV_HOST_MEMORY,
    KEEP_ORIGINAL,
    TILE,
    CALIBRATE,
    SELF_CHECK,
    GATHER_MAX_TOKENS,
    GATHER_TIMEOUT,
    GATHER_TRANSPORT,
    CACHE_DIR,
    RECORD,
    FINGERPRINTS,
    FORCE_ARCH,
)
REGISTRY: tuple[Variable[Any], ...] = (*_OURS, *ROUTE_SWITCHES, DCP_MAX_TOKENS)

# The engines' own variables that decide whether a route can run.
VLLM_BATCH_INVARIANT = Variable(
    "VLLM_BATCH_INVARIANT", _parse_switch, default="0", help="vLLM's invariant mode."
)
PLUGIN_ALLOW_LISTS = {"vllm": "VLLM_PLUGINS", "sglang": "SGLANG_PLUGINS"}


def overlay(values: Mapping[str, str | None]) -> Environment:
    """The process's environment with these values laid over it. None changes nothing."""
    return {**os.environ, **{name: text for name, text in values.items() if text is not None}}


@contextlib.contextmanager
def applied(environment: Environment) -> Iterator[None]:
    """Has the process take our variables from an overlay, for a while."""
    before = {v.name: os.environ.get(v.name) for v in REGISTRY if v.name in environment}
    os.environ.update({name: environment[name] for name in before})
    try:
        yield
    finally:
        for name, text in before.items():
            if text is None:
                del os.environ[name]
            else:
                os.environ[name] = text


def is_on(switch: Variable[bool | None], *, on_gpu: bool) -> bool:
    """For a switch whose `auto` leaves it off on the CPU."""
    wanted = switch.get()
    return on_gpu if wanted is None else wanted


def vllm_invariant_mode(environment: Environment | None = None) -> str | None:
    return VLLM_BATCH_INVARIANT.name if VLLM_BATCH_INVARIANT.get(environment) else None


def default_to_vllm_invariant_mode() -> None:
    """For this process and those that it starts. A value that the user has set stays."""
    if not os.environ.get(VLLM_BATCH_INVARIANT.name):
        os.environ[VLLM_BATCH_INVARIANT.name] = "1"


def given() -> dict[str, str]:
    """The plugin's variables that are set, for processes that would not inherit them."""
    return {v.name: os.environ[v.name] for v in REGISTRY if v.name in os.environ}


def add_route(name: str) -> None:
    """For this process and those that it starts, beside the routes that the user has set."""
    if name not in (items := ROUTES.get()):
        os.environ[ROUTES.name] = ",".join((*items, name))


def gather_max_tokens(environment: Environment | None = None) -> int:
    limit = GATHER_MAX_TOKENS.get(environment)
    return min(limit, DCP_MAX_TOKENS.get(environment) or limit)


def api_key_variable(role: str) -> str:
    """For `compare`'s baseline or candidate. Keys stay out of the registry's reach."""
    return f"{role.upper()}_API_KEY"


def api_key(role: str) -> str | None:
    return os.environ.get(api_key_variable(role), "").strip() or None


def without_api_keys() -> dict[str, str]:
    """The process's environment, for code that is not trusted with a server's key."""
    return {name: text for name, text in os.environ.items() if not name.endswith("_API_KEY")}


def torchrun_local_rank() -> int | None:
    return int(os.environ["LOCAL_RANK"]) if "TORCHELASTIC_RUN_ID" in os.environ else None


def allows_plugin(engine: str, environment: Environment | None = None) -> bool:
    """Whether the engine's allow-list, if there is one, lets it load this plugin."""
    text = _or_process(environment).get(PLUGIN_ALLOW_LISTS[engine])
    # vLLM reads an empty list as "no plugins", and SGLang as "no list".
    if text is None or (not text and engine == "sglang"):
        return True
    # Only SGLang forgives spaces.
    return "kernel_routes" in (_parse_list(text) if engine == "sglang" else text.split(","))


def validate(environment: Environment | None = None) -> None:
    """Raises ConfigError for a bad value, or for a name that looks like ours and is not."""
    known = [variable.name for variable in REGISTRY]
    for name in _or_process(environment):
        if name.upper().replace("-", "_").startswith(PREFIX[:-1]) and name not in known:
            raise ConfigError(f"Unknown variable {name!r}. {suggestion(name.upper(), known)}")
    for variable in _OURS:  # The forks' may be the engine's to read.
        variable.get(environment)
