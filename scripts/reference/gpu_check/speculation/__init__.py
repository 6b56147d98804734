"""Speculative decoding changes no answer, and how fast it is."""

from reference.gpu_check.harness import Harness
from reference.gpu_check.speculation import equality, head, speed


def run(harness: Harness) -> None:
    if harness.wants("head"):
        head.run(harness)
    if harness.wants("equality"):
        equality.run(harness)
    speed.run(harness)
