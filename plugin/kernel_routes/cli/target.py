"""The options that explain and compile share: a model, the device and the settings."""

import argparse
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from kernel_routes import envs, gpus, packages, selection, tiles
from kernel_routes.cli import env_file
from kernel_routes.planning import config

if TYPE_CHECKING:
    from kernel_routes.tools.estimate import Deployment

_MOST_RANKS = 1024
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16"}


def _device(value: str) -> gpus.Card | str:
    if value.lower() == "cpu":
        return "cpu"
    if match := re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)[af]?", value.lower()):
        arch = int(match[1] + match[2])
        return gpus.Card(f"sm_{arch}", arch, tiles.architecture(arch).example.multiprocessors, None)
    try:
        return gpus.find(value)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def count_up_to(most: int) -> Callable[[str], int]:
    def count(value: str) -> int:
        if not value.isdecimal() or not 0 < int(value) <= most:
            raise argparse.ArgumentTypeError(f"expected 1 to {most}, not {value!r}")
        return int(value)

    return count


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--gpu", "--arch", type=_device, help="a name such as h100, or sm_90, or cpu")
    ranks = count_up_to(_MOST_RANKS)
    add("--tp", type=ranks, metavar="N", help="the tensor-parallel size (default: 1)")
    add(
        "--dtype",
        type=lambda value: _DTYPES.get(value.lower(), value.lower()),
        choices=("bfloat16", "float16"),
        help="the server's, if it is not the config's",
    )
    add(
        "--engine",
        choices=selection.ENGINES,
        help="narrow to one engine (for a MODEL, vllm by default)",
    )
    add("--env-file", type=Path, help="variables to lay over the environment")


def _switches_of_installed_vllm() -> tuple[str, ...]:
    """Reads vLLM's variables as text, since importing it takes seconds."""
    path = packages.source_of("vllm.envs")
    source = path.read_bytes() if path else b""
    return tuple(switch.name for switch in envs.ROUTE_SWITCHES if switch.name.encode() in source)


def _local_card() -> gpus.Card | None:
    import torch

    from kernel_routes.cuda.device import gpu

    if not torch.cuda.is_available():
        return None
    own = torch.cuda.get_device_properties(0)
    card = gpus.Card(own.name, gpu(0).arch, gpu(0).multiprocessors, own.total_memory / 2**30)
    try:
        known = gpus.find(own.name)
    except ValueError:
        return card
    return replace(card, terabytes_per_second=known.terabytes_per_second, teraflops=known.teraflops)


class Request:
    """What the options and the environment ask for. With a model, it fills in what they omit."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        profile = env_file.read(arguments.env_file) if arguments.env_file else env_file.Profile()
        self.environment = envs.overlay(profile.values)
        self.warnings = profile.warnings
        self.config = None if arguments.model is None else config.read(arguments.model)
        if self.config and not self.environment.get(envs.ROUTES.name, "").strip():
            self.environment = {**self.environment, envs.ROUTES.name: "auto"}
            self.warnings.append(f"{envs.ROUTES.name} is not set, so this assumes auto.")
        device = arguments.gpu
        if self.config and device is None:
            device = _local_card()
        if self.config and device is None:
            device = gpus.find("H100")
            self.warnings.append("There is no GPU here and no --gpu, so this assumes an H100.")
        self.card: gpus.Card | None = None if device == "cpu" else device
        self.arch: str | None = f"sm_{self.card.arch}" if self.card else device
        engine = arguments.engine or ("vllm" if self.config else None)
        self.engines = [engine] if engine else list(selection.ENGINES)
        self._target = selection.Target(engine, self.arch)
        if "vllm" in self.engines:
            self._target = replace(
                self._target,
                invariant_mode=envs.vllm_invariant_mode(self.environment),
                own_switches=_switches_of_installed_vllm(),
            )
        self.selection = selection.select(self._target, self.environment)
        self.warnings += self.selection.warnings

    def is_candidate(self, route: selection.Route) -> bool:
        """Whether start-up would time it here, under `auto`."""
        return selection.is_candidate(route, self._target, self.environment)

    def plan(self) -> "Deployment":
        """Call it under `envs.applied(self.environment)`."""
        from kernel_routes.tools import estimate

        assert self.config is not None
        return estimate.plan(
            self.config,
            self.selection,
            self.engines[0],
            self.card,
            self._arguments.tp or 1,
            self._arguments.dtype,
            is_invariant=self._target.invariant_mode is not None,
        )
