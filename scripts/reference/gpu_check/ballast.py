"""Takes all but some bytes of the card's free memory, and prints how many of those others use."""

import os
import sys
import time

import torch

_POLL_SECONDS = 0.002


def main() -> None:
    parent = os.getppid()
    free, _ = torch.cuda.mem_get_info()
    ballast = torch.empty(max(free - int(sys.argv[1]), 0), dtype=torch.uint8, device="cuda")
    left, _ = torch.cuda.mem_get_info()
    last = None
    # A check that is killed must not leave the card full.
    while os.getppid() == parent:
        used = left - torch.cuda.mem_get_info(ballast.device)[0]
        if used != last:
            print(used, flush=True)
            last = used
        time.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    main()
