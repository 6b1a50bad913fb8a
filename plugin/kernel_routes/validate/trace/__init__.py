"""Reads, writes and validates folders in the FlashInfer Trace format. See docs/validate.md."""
