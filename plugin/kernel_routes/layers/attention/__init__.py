"""The attention that an on-policy server and its trainer share."""
