"""The bitsandbytes that both transformers and the product use."""

import os

_VARIABLE = "CRYNUX_LAUNCH_BITSANDBYTES"


def library_folder() -> str:
    if folder := os.environ.get(_VARIABLE):
        return folder
    raise LookupError(f"set {_VARIABLE} to a folder that holds bitsandbytes 0.50.2")
