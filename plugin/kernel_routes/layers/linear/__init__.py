"""The one routed layer, hook and op behind packed-linear and deterministic-linear."""
