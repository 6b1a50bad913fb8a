"""The one routed layer of experts behind packed-experts and deterministic-experts."""
