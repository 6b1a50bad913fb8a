"""For the engines' processes in tests: a fifth of their import time goes to garbage collection."""

import gc

gc.set_threshold(200_000, 50, 100)
