"""Runs as `scripts/python` starts. Collecting garbage took a third of a short script's time."""

import atexit
import gc

# Importing torch and transformers makes millions of objects, and next to no garbage.
gc.set_threshold(200_000)
atexit.register(gc.freeze)
