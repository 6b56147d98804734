"""A byte-level tokenizer with no merges, and its chat template."""

from pathlib import Path

from reference.files import write_json
from reference.shapes import END, PAD, START, STOP, Json

_SPECIAL = {"<|pad|>": PAD, "<|start|>": START, "<|end|>": END, "<|stop|>": STOP}

_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|start|>' + message.role + '\\n' + message.content + '<|end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start|>assistant\\n' }}{% endif %}"
)

_BYTE_LEVEL = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": False,
    "use_regex": False,
}


def byte_symbols() -> list[str]:
    """The byte-level alphabet: a printable byte is itself, the others move past U+00FF."""
    hidden = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    return [chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]


def _start_token_adder() -> Json:
    start = {"SpecialToken": {"id": "<|start|>", "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, second],
        "special_tokens": {
            "<|start|>": {"id": "<|start|>", "ids": [START], "tokens": ["<|start|>"]}
        },
    }


def write_tokenizer(folder: Path, vocab_size: int, adds_start_token: bool) -> None:
    symbols = byte_symbols()
    vocab = {symbol: byte for byte, symbol in enumerate(symbols)} | _SPECIAL
    # No text encodes to the remaining ids, but each decodes to a word of its own.
    vocab |= {f"{symbols[32]}w{token}": token for token in range(len(vocab), vocab_size)}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": token, "content": text, "special": True, **flags}
            for text, token in _SPECIAL.items()
        ],
        "normalizer": None,
        "pre_tokenizer": _BYTE_LEVEL,
        "post_processor": _start_token_adder() if adds_start_token else None,
        "decoder": _BYTE_LEVEL,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|start|>",
        "eos_token": "<|end|>",
        "pad_token": "<|pad|>",
        "chat_template": _TEMPLATE,
    }
    write_json(folder / "tokenizer.json", tokenizer)
    write_json(folder / "tokenizer_config.json", settings)
