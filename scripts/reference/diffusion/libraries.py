"""The judges, which have too few annotations to be checked against."""

import importlib
from typing import Any

compel: Any = importlib.import_module("compel")
diffusers: Any = importlib.import_module("diffusers")
transformers: Any = importlib.import_module("transformers")

diffusers.logging.set_verbosity_error()
diffusers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
