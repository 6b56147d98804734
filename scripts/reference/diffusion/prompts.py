"""Random prompts, and what compel makes of them with encoders that are easy to repeat."""

import random
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import pyparsing
import torch

from reference.diffusion import stock, vocabulary
from reference.diffusion.libraries import compel, transformers
from reference.diffusion.shapes import Config

_ODD_WORDS = ["35mm", "f/1.8", "sci-fi", "It's", "CAFÉ", "猫", "wow!", "!", "[x]", "<a:b:1>", "4.5"]
_STRAYS = [*'()",.+-=:;!\\ \n\t\xa0', "--", "\\(", "\\)", '\\"', "\\-", '""', "()", "1", ".5"]
_WEIGHTS = ["", "+", "++", "-", "--", "1.3", "0.5", ".7", "2", "0", "1.", "-1.2", ".attend(0.8)"]
_CALLS = [".swap(dog)", ".blend(1)", " withLora(x, 1)"]


class _Encoder:
    """Each position gets a hash of the tokens that it may see. The tests have the same in Rust."""

    device = torch.device("cpu")
    dtype = torch.float32

    def __call__(self, tokens: torch.Tensor, mask: torch.Tensor | None, **_: object) -> Any:
        seen = (tokens + 1) * torch.arange(1, tokens.shape[1] + 1) * (1 if mask is None else mask)
        states = (seen.cumsum(1) % 1009 / 1009).unsqueeze(2)
        return SimpleNamespace(
            last_hidden_state=states, hidden_states=[states] * 2, text_embeds=tokens
        )


def _text(chance: random.Random, pieces: int, depth: int = 0) -> str:
    text = ""
    for _ in range(pieces):
        kind = chance.random()
        if kind < 0.15 and depth < 2:
            inside = _text(chance, chance.randint(1, 5), depth + 1)
            text += chance.choice(["({})", "({})", '"{}"']).format(inside) + chance.choice(_WEIGHTS)
        elif kind < 0.3:
            text += chance.choice(_STRAYS)
        else:
            text += chance.choice([*vocabulary.WORDS, *_ODD_WORDS])
            text += chance.choice(_WEIGHTS) if kind > 0.85 else ""
        text += chance.choice([" ", " ", " ", ", ", ",", ""])
    return text


def prompt(chance: random.Random) -> str:
    kind = chance.random()
    if kind < 0.08:
        first, second = (_text(chance, 3, depth=1) for _ in range(2))
        return f'("{first}", "{second}").and({chance.choice(["", "1, 0.5", "1.5,-1", "1"])})'
    if kind < 0.1:
        return f"({_text(chance, 1)}){chance.choice(_CALLS)}"
    if kind < 0.13:
        return chance.choice(["x", "cat ", "a dog; ", "! ", "red- !"]) * chance.randint(70, 80)
    return _text(chance, chance.choice([0, 2, 4, 8, 16]))


def cases(models: Path, count: int) -> list[Config]:
    """`sums` and `pooled` have the prompt's and then the negative's, unless compel fails."""

    def tokenizer(folder: str) -> Any:
        return transformers.CLIPTokenizer.from_pretrained(models / folder)

    first = {"tokenizer": tokenizer("sd15/tokenizer"), "text_encoder": _Encoder()}
    second = {"tokenizer_2": tokenizer("sdxl/tokenizer_2"), "text_encoder_2": _Encoder()}
    pipelines = {"sd15": SimpleNamespace(**first), "sdxl": SimpleNamespace(**first, **second)}
    chance = random.Random(0)
    made = []
    # compel would build its grammar for every prompt, and take seconds over nested brackets.
    pyparsing.ParserElement.enable_packrat(None)
    parse = staticmethod(cache(compel.PromptParser().parse_conjunction))
    with patch.object(compel.Compel, "parse_prompt_string", parse):
        for _ in range(count):
            model = chance.choice(list(pipelines))
            case: Config = {"model": model, "prompt": prompt(chance), "negative": prompt(chance)}
            try:
                tensors = stock.embeddings(pipelines[model], case["prompt"], case["negative"])
            except Exception as error:
                case["error"] = repr(error)
            else:
                values = [tensor[0].tolist() for tensor in tensors.values()]
                case |= {"sums": values[:2], "pooled": values[2:]}
            made.append(case)
    return made
