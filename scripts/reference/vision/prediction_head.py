"""Tiny Qwen3.5 models with a prediction head, and what that head must draft.

transformers ignores a checkpoint's `mtp.*` tensors, so the head is built here from its layers.
"""

import argparse
import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from reference.checkpoint import random_tensor
from reference.files import write_json
from reference.shapes import END, START, Json
from reference.tasks import text_of
from reference.vision.folder import write_model
from reference.vision.models import MODELS, VOCAB

WITH_HEADS = {f"{name}-head": MODELS[name] for name in ("qwen3-5", "qwen3-5-moe")}
# With so few tokens to choose from, a random head is often right.
LETTERS = list(b"abc")
ONLY_LETTERS: Json = {"suppress_tokens": [token for token in range(VOCAB) if token not in LETTERS]}

# The prompt is three chunks of 64 tokens, and the answer crosses into a fourth page.
_PROMPT, _NEW_TOKENS, _DRAFTS = text_of(150), 40, 3


class _Head(torch.nn.Module):
    """Position i takes the model's final, normed hidden state i, and token i + 1."""

    def __init__(self, decoder: Any) -> None:
        super().__init__()
        config = copy.deepcopy(decoder.config)
        config.layer_types = ["full_attention"]
        width, norm = config.hidden_size, type(decoder.norm)
        self.pre_fc_norm_embedding = norm(width, config.rms_norm_eps)
        self.pre_fc_norm_hidden = norm(width, config.rms_norm_eps)
        self.fc = torch.nn.Linear(2 * width, width, bias=False)
        self.layers = torch.nn.ModuleList([type(decoder.layers[0])(config, 0)])
        self.norm = norm(width, config.rms_norm_eps)
        self.rotary = type(decoder.rotary_emb)(config)

    def forward(self, embedded: torch.Tensor, hidden: torch.Tensor) -> Any:
        halves = self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)
        inputs, length = self.fc(torch.cat(halves, dim=-1))[None], len(hidden)
        causal = torch.full((1, 1, length, length), -torch.inf).triu(1)
        rotation = self.rotary(inputs, torch.arange(length)[None])
        return self.norm(self.layers[0](inputs, rotation, attention_mask=causal))[0]


def _add_head(folder: Path, decoder: Any) -> _Head:
    head, path = _Head(decoder).eval(), folder / "model.safetensors"
    weights = {
        name: random_tensor(f"mtp.{name}", parameter.shape, torch.float32, "cpu")
        for name, parameter in head.named_parameters()
    }
    head.load_state_dict(weights)
    stored = load_file(path) | {f"mtp.{name}": tensor for name, tensor in weights.items()}
    # The model still reads the file that it was loaded from.
    save_file(stored, path.with_suffix(".new"), metadata={"format": "pt"})
    path.with_suffix(".new").replace(path)
    return head


def _best_letter(logits: torch.Tensor) -> int:
    return LETTERS[int(logits[LETTERS].argmax())]


def _draft(model: Any, head: _Head, tokens: list[int], hidden: torch.Tensor) -> torch.Tensor:
    """The logits of greedy drafts after `tokens`. A later draft takes the head's own output."""
    embed, inputs, rows = model.get_input_embeddings(), tokens[1:], []
    for _ in range(_DRAFTS):
        output = head(embed(torch.tensor(inputs)), hidden)[-1:]
        rows.append(model.lm_head(output)[0])
        inputs, hidden = [*inputs, _best_letter(rows[-1])], torch.cat([hidden, output])
    return torch.stack(rows)


def _expected(model: Any, head: _Head) -> Json:
    prompt = [START, *f"user\n{_PROMPT}".encode(), END, *b"\n", START, *b"assistant\n"]
    tokens, logits = list(prompt), []
    for _ in range(_NEW_TOKENS):
        output = model.model.language_model(torch.tensor([tokens]), use_cache=False)
        hidden = output.last_hidden_state[0]
        tokens.append(_best_letter(model.lm_head(hidden[-1])))
        logits.append(_draft(model, head, tokens, hidden))
    return {
        "prompt": _PROMPT,
        "prompt_ids": prompt,
        "completion_ids": tokens[len(prompt) :],
        # Entry i is for the drafts after i + 1 generated tokens.
        "draft_logits": torch.stack(logits).tolist(),
    }


def write_models_with_heads(folder: Path) -> None:
    """Each model's folder also gets `expected-drafts.json`."""
    for name, shape in WITH_HEADS.items():
        text = shape.config["text_config"] | {"mtp_num_hidden_layers": 1}
        write_model(folder / name, replace(shape, config=shape.config | {"text_config": text}))
        write_json(folder / name / "generation_config.json", ONLY_LETTERS)
        factory: Any = AutoModelForImageTextToText
        model = factory.from_pretrained(folder / name, dtype=torch.float32).eval()
        with torch.no_grad():
            head = _add_head(folder / name, model.model.language_model)
            write_json(folder / name / "expected-drafts.json", _expected(model, head))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="each model becomes a folder in here")
    # The models are too small to gain from more, and a large machine would be slower.
    torch.set_num_threads(1)
    write_models_with_heads(parser.parse_args().folder)


if __name__ == "__main__":
    main()
