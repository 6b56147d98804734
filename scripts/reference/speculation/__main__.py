"""Times `--speculate off` against `auto` on real weights, and checks that the texts are equal.

A rate leaves out the prompt. A speed-up is the median of the rounds' own.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from reference.files import write_json
from reference.gpu_check.harness import CheckError, Harness
from reference.processes import ProcessError
from reference.product import RELEASE_BINARIES, Product
from reference.speculation import timing

_TIMEOUT = 1800


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["editing", "chat"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft", help="a smaller model with the same tokens")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--bin", type=Path, default=RELEASE_BINARIES, help="the binaries' folder")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--chat-tokens", type=int, default=96, help="the longest answer in a chat")
    parser.add_argument("--out", type=Path, help="a JSON file for every round, and the texts")
    parser.epilog = "Any other option is passed to both servers."
    args, options = parser.parse_known_args()
    args.options = ["--model", args.model, *options]
    return args


def _measure(args: argparse.Namespace, harness: Harness) -> None:
    cases = timing.editing()
    if args.case == "chat":
        cases = {
            "chat, greedy": timing.chat(args.chat_tokens),
            "chat, sampled at 0.7": timing.chat(args.chat_tokens, temperature=0.7, top_p=0.9),
        }
    drafter = ["--draft", args.draft] if args.draft else []
    with timing.servers(harness, args.case, args.options, drafter) as servers:
        for name, requests in cases.items():
            harness.figures[name] = servers.compare(requests, args.rounds)
            print(f"{name}: {timing.summary(harness.figures[name])}", flush=True)
            if args.out:
                write_json(args.out, harness.figures)


def main() -> None:
    args = _arguments()
    with tempfile.TemporaryDirectory() as folder:
        product = Product(args.bin.resolve(), args.device)
        try:
            _measure(args, Harness(product, Path(folder), Path(folder), _TIMEOUT, []))
        except (CheckError, ProcessError, OSError) as error:
            sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
