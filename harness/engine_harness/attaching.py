"""Hands layers that were built alone to the plugin, as an engine's worker would."""

import contextlib

from torch import nn

from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.engines.session import Session


def attach(session: Session, model: nn.Module) -> None:
    loaded = LoadedModel(
        model,
        ties_embeddings=False,
        offloads_weights=False,
        kv_room=16 << 30,
        kv_floor=0,
        weights_pool=contextlib.nullcontext,
        log=session.log,
    )
    session.attach(loaded)
