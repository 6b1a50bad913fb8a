"""The quality gate between two running servers. Nothing here imports torch."""
