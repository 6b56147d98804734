"""What transformers makes of a prompt."""

from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

from reference.shapes import Json


def load_model(folder: Path) -> Any:
    has_tower = hasattr(AutoConfig.from_pretrained(folder), "vision_config")
    factory: Any = AutoModelForImageTextToText if has_tower else AutoModelForCausalLM
    return factory.from_pretrained(folder, dtype=torch.float32)


def first_logits(model: Any, folder: Path, prompt: str) -> Json:
    """The prompt's tokens as a user's message, and the logits that follow them."""
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "user", "content": prompt}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    with torch.no_grad():
        logits = model(torch.tensor([ids]), use_cache=False).logits[0, -1]
    return {"prompt": prompt, "prompt_ids": ids, "logits": [round(it, 5) for it in logits.tolist()]}
