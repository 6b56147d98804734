"""Makes GGUF files with llama.cpp's tools, and records their oracles' results in `expected.jsonl`.

`CRYNUX_TESTS_GGUF=FOLDER scripts/test gguf::converted` then compares ours with those.
"""

import argparse
import json
from pathlib import Path

from reference.gguf import smollm2, tiny, vocabularies
from reference.gguf.llama_cpp import LlamaCpp

_SETS = {
    "tiny": tiny.few_families,
    "tiny-recent": tiny.few_recent_families,
    "tiny-vocabularies": vocabularies.trained,
    "families": tiny.every_family,
    "smollm2-135m": smollm2.small,
    "smollm2-1.7b": smollm2.large,
    "vocabularies": vocabularies.real,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("sets", nargs="+", choices=_SETS)
    parser.add_argument(
        "--source",
        type=Path,
        required=True,
        help="llama.cpp's sources, with the package sentencepiece installed into their gguf-py",
    )
    parser.add_argument("--programs", type=Path, required=True, help="llama-quantize's folder")
    args = parser.parse_args()
    tools = LlamaCpp(args.source.resolve(), args.programs.resolve())
    args.folder.mkdir(parents=True, exist_ok=True)
    with (args.folder / "expected.jsonl").open("w") as expected:
        for name in args.sets:
            for case in _SETS[name](tools, args.folder):
                print(json.dumps(case, separators=(",", ":")), file=expected, flush=True)


if __name__ == "__main__":
    main()
