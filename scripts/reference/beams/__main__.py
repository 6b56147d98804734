"""Writes the beam tasks into a folder, with what transformers makes of them in each mode."""

import argparse
from pathlib import Path

from reference.beams.cases import write_beam_tasks
from reference.expected import expected_outcomes
from reference.files import write_json

_RANKS = {"device_map": 1, "tensor_parallel": 2}
_TIMEOUT = 900


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    tasks = write_beam_tasks(folder)
    outcomes = {
        mode: expected_outcomes(tasks, ranks, "cpu", folder / mode, _TIMEOUT)
        for mode, ranks in _RANKS.items()
    }
    write_json(folder / "expected.json", outcomes)


if __name__ == "__main__":
    main()
