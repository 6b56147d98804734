"""Writes a model as an ordinary folder: weights, tokenizer, processor and chat template."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from reference.checkpoint import random_tensor
from reference.files import read_json, write_json
from reference.shapes import END, START
from reference.tokenizer import write_tokenizer
from reference.vision.models import IMAGE_TOKEN, Model

_TEMPLATE = (
    "{% for message in messages %}{{ '<|start|>' + message.role + '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for block in message.content %}"
    "{{ 'PLACEHOLDER' if block.type == 'image' else block.text }}"
    "{% endfor %}{% endif %}{{ '<|end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start|>assistant\\n' }}{% endif %}"
)
# These were published before transformers nested their parts as it does now.
_PUBLISHED_NAMES = {
    "qwen2_5_vl": {"model.visual.": "visual.", "model.language_model.": "model."},
    "gemma3": {
        "model.vision_tower.": "vision_tower.vision_model.",
        "model.language_model.": "language_model.model.",
        "model.multi_modal": "multi_modal",
    },
}


def _write_tokenizer(folder: Path, model: Model) -> None:
    """The plain models' tokenizer, some of whose spare ids become special tokens."""
    write_tokenizer(folder, model.vocab, adds_start_token=False)
    tokenizer = read_json(folder / "tokenizer.json")
    special = dict(enumerate(model.special_tokens, start=IMAGE_TOKEN))
    vocab = tokenizer["model"]["vocab"]
    tokenizer["model"]["vocab"] = {special.get(token, text): token for text, token in vocab.items()}
    added = tokenizer["added_tokens"]
    added += [{**added[0], "id": token, "content": text} for token, text in special.items()]
    write_json(folder / "tokenizer.json", tokenizer)

    settings = read_json(folder / "tokenizer_config.json")
    del settings["chat_template"]
    write_json(folder / "tokenizer_config.json", settings | model.named_tokens)
    template = _TEMPLATE.replace("PLACEHOLDER", model.placeholder)
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")


def _stored_name(name: str, model: Model) -> str:
    for own, published in _PUBLISHED_NAMES.get(model.config["model_type"], {}).items():
        name = name.replace(own, published)
    return name


def _write_weights(folder: Path, model: Model) -> None:
    factory: Any = AutoModelForImageTextToText
    with torch.device("meta"):
        built = factory.from_config(AutoConfig.from_pretrained(folder))
    stored = built.state_dict()
    # The scalars are the bounds of an audio tower, which never runs.
    buffers = [(name, it) for name, it in built.named_buffers() if name in stored and it.dim()]
    tensors = {
        _stored_name(name, model): random_tensor(name, parameter.shape, torch.float32, "cpu")
        for name, parameter in [*built.named_parameters(), *buffers]
    }
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def write_all_but_weights(folder: Path, model: Model) -> None:
    write_json(folder / "config.json", model.config)
    write_json(folder / "generation_config.json", {"bos_token_id": START, "eos_token_id": END})
    write_json(folder / "preprocessor_config.json", model.image_processor)
    if model.processor:
        write_json(folder / "processor_config.json", model.processor)
    _write_tokenizer(folder, model)


def write_model(folder: Path, model: Model) -> None:
    write_all_but_weights(folder, model)
    _write_weights(folder, model)
