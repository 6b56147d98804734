"""A small CLIP tokenizer, in the files that Stable Diffusion's repositories keep theirs in."""

from itertools import pairwise
from pathlib import Path

from tokenizers.pre_tokenizers import ByteLevel  # type: ignore[import-untyped]

from reference.files import write_json

START, END = "<|startoftext|>", "<|endoftext|>"
POSITIONS = 77
WORDS = ("a", "red", "cat", "dog", "on", "the", "old", "boat", "in", "fog", "oil", "blurry", "sky")


def _merges() -> list[tuple[str, str]]:
    """Each word grows from its first letter."""
    merges = []
    for word in WORDS:
        stages = [word[:length] for length in range(1, len(word))] + [f"{word}</w>"]
        merges += [(short, long.removeprefix(short)) for short, long in pairwise(stages)]
    return list(dict.fromkeys(merges))


def _tokens() -> list[str]:
    letters = sorted(ByteLevel.alphabet())
    merged = [left + right for left, right in _merges()]
    return [*letters, *(f"{letter}</w>" for letter in letters), *merged, START, END]


SIZE = len(_tokens())


def write_tokenizer(folder: Path, pad: str) -> None:
    def added(content: str) -> dict[str, object]:
        flags = {"lstrip": False, "rstrip": False, "single_word": False, "normalized": True}
        return {"content": content, **flags}

    write_json(folder / "vocab.json", {token: index for index, token in enumerate(_tokens())})
    lines = ["#version: 0.2", *(" ".join(merge) for merge in _merges())]
    (folder / "merges.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    special = {"bos_token": added(START), "eos_token": added(END), "unk_token": added(END)}
    write_json(folder / "special_tokens_map.json", {**special, "pad_token": pad})
    typed = {name: {"__type": "AddedToken", **token} for name, token in special.items()}
    config = {"tokenizer_class": "CLIPTokenizer", "model_max_length": POSITIONS, "pad_token": pad}
    write_json(folder / "tokenizer_config.json", {**config, **typed})
