"""The settings under which the stock Crynux worker runs torch."""

import os

import torch


def apply_stock_settings() -> None:
    """Call before anything touches CUDA."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":16:8"
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_tf32 = False
    # Stock leaves cuDNN attention on, but it does not repeat its own bits.
    torch.backends.cuda.enable_cudnn_sdp(False)
