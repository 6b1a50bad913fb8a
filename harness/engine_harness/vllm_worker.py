"""Methods that the vLLM driver calls inside each worker."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from engine_harness import probes


def _load(model: Any, folder: str) -> None:
    # Through the class, past the plugin's wrapper: the tests are of its other safeguards.
    type(model).load_weights(model, load_file(Path(folder, "model.safetensors")).items())


class FileTransfer:
    """A weight transfer that, as NCCL and RDMA can, leaves torch's write counters unchanged."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def update_weights(self, update_info: dict[str, str]) -> None:
        with torch.autograd._unsafe_preserve_version_counter(tuple(self._model.parameters())):
            if "file" in update_info:
                self._model.load_weights(load_file(update_info["file"]).items())
            else:
                _load(self._model, update_info["folder"])

    def start_weight_update(self) -> None: ...
    def finish_weight_update(self) -> None: ...
    def reset_weight_update_target(self) -> None: ...
    def shutdown(self) -> None: ...


class Extension:
    def route_reports(self) -> list[dict[str, Any]]:
        return probes.reports()

    def swap_weights(self: Any, attribute: str) -> None:
        """Negates each projection, by a new "data" or a new "weight". A second call undoes it."""
        kept = vars(self).setdefault("_swapped_out", {})
        for name, layer in self.get_model().named_modules():
            if name.endswith("_proj"):
                holder = layer.weight if attribute == "data" else layer
                if name in kept:
                    setattr(holder, attribute, kept.pop(name))
                else:
                    kept[name] = getattr(holder, attribute)
                    setattr(holder, attribute, torch.nn.Parameter(-layer.weight, False))

    def negate_outputs(self: Any, suffix: str) -> None:
        """By a forward hook on each module whose name ends so."""
        for name, module in self.get_model().named_modules():
            if name.endswith(suffix):
                module.register_forward_hook(lambda _module, _inputs, output: -output)

    def attach_file_transfer(self: Any) -> None:
        self.weight_transfer_engine = FileTransfer(self.get_model())

    def load_weights_by_model(self: Any, file: str) -> None:
        self.get_model().load_weights(weights=load_file(file).items())

    def load_own_parameters(self: Any, file: str) -> None:
        with torch.no_grad():
            self.reload_weights(load_file(file).items(), is_checkpoint_format=False)

    def load_weights_directly(self: Any, folder: str) -> None:
        _load(self.get_model(), folder)
