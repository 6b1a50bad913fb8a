"""TRL's trainers, with their server's log-probabilities. This package imports TRL."""

from kernel_routes.trl.trainer import GRPOTrainer

__all__ = ["GRPOTrainer"]
