"""Writes a scripted model: each token names the next, and a prompt's last picks the script.

Random weights never think or call a tool, and a model that does is too large for a test.
"""

import argparse
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from reference.files import read_json, write_json
from reference.shapes import END, STOP, TINY
from reference.tokenizer import byte_symbols, write_tokenizer

REASONING = "A greeting.\n\nI <b>should</b> return it."
GREETING = "Grüß dich, 世界! How may I help?"
REMARK = "Let me look."
FORECAST = "Zürich has 21 °C; Oslo has 9."
# What the calls of both formats say.
ARGUMENTS = [{"city": "Zürich", "days": 2, "zip": "8001"}, {"city": "Oslo </tool_call>"}]
RESULTS = ["21", "9"]

_HERMES = """<think>
Two cities, two calls.
</think>

<tool_call>
{"name": "weather", "arguments": {"city": "Zürich", "days": 2, "zip": "8001"}}
</tool_call>
<tool_call>
{"name": "weather", "arguments": {"city": "Oslo </tool_call>"}}
</tool_call>"""

_XML = f"""{REMARK}

<tool_call>
<function=weather>
<parameter=city>
Zürich
</parameter>
<parameter=days>
2
</parameter>
<parameter=zip>
8001
</parameter>
</function>
</tool_call>
<tool_call>
<function=weather>
<parameter=city>
Oslo </tool_call>
</parameter>
</function>
</tool_call>"""

_SCRIPTS = {
    "G": GREETING,
    "T": f"<think>\n{REASONING}\n</think>\n\n{GREETING}",
    # The prompt ends with `<think>` and a line break.
    "\n": f"{REASONING}\n</think>\n\n{GREETING}",
    "H": _HERMES,
    "X": _XML,
    "F": FORECAST,
    "?": "The calls or their results did not reach the template.",
}

# The forecast is cued only if the calls come back as real templates need them: with a mapping.
_TEMPLATE = """
{%- if tools %}Write each call in <tool_call>.{% endif %}
{%- for message in messages %}<|start|>{{ message.role }} {{ message.content }}<|end|>{% endfor %}
{%- if messages[-1].role == 'tool' %}
    {%- set call = messages[1].tool_calls[0] %}
    {%- set is_whole = call.function.name == tools[0].function.name
        and call.function.arguments.days == 2 and messages[2].tool_call_id == call.id
        and messages[2:] | map(attribute='content') | list == ['21', '9'] %}
    {{- 'F' if is_whole else '?' }}
{%- elif tools %}{{ 'X' if call_format == 'xml' else 'H' }}
{%- elif open_thinking %}{{ '<think>\\n' }}
{%- elif enable_thinking is false %}G
{%- else %}T
{%- endif %}"""

# For a model with one script, which the prompt's final line break cues.
_ONE_SCRIPT_TEMPLATE = """
{%- if tools %}Write each call in <tool_call>.{% endif %}
{%- for message in messages %}<|start|>{{ message.role }} {{ message.content }}<|end|>{% endfor %}
{{- '<think>\\n' if open_thinking else '\\n' }}"""

# Of the vocabulary and of the hidden state, in which each token has a direction of its own.
_SIZE = 512


def _cut(script: bytes, taken: set[bytes]) -> list[bytes]:
    """Short pieces that no other token spells, cut with no regard for tags or characters."""
    pieces = [b""]
    for byte in script:
        if len(pieces[-1]) >= 3 and pieces[-1] not in taken:
            taken.add(pieces[-1])
            pieces.append(b"")
        pieces[-1] += bytes([byte])
    while len(pieces[-1]) < 3 or pieces[-1] in taken:
        pieces[-2:] = [pieces[-2] + pieces[-1]]
    taken.add(pieces[-1])
    return pieces


def _write_weights(folder: Path, successors: dict[int, int]) -> None:
    head = np.zeros((_SIZE, _SIZE), np.float32)
    for token in range(_SIZE):
        # After the norm, a logit of 45 among zeros: sampling follows the script too.
        head[successors.get(token, END), token] = 2
    tensors: dict[str, NDArray[np.float32]] = {"lm_head": head}
    tensors["model.embed_tokens"] = np.eye(_SIZE, dtype=np.float32)
    # The one layer adds nothing.
    projections = [f"self_attn.{name}" for name in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]
    tensors |= {f"model.layers.0.{name}_proj": np.zeros_like(head) for name in projections}
    for norm in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        tensors[f"model.{norm}"] = np.ones(_SIZE, np.float32)
    save_file({f"{name}.weight": t for name, t in tensors.items()}, folder / "model.safetensors")


def write_scripted_model(
    folder: Path, scripts: dict[str, str], template: str, context: int = 4096
) -> None:
    symbols = byte_symbols()
    taken: set[bytes] = set()
    spellings: dict[str, int] = {}
    successors: dict[int, int] = {}
    for cue, script in scripts.items():
        pieces = ["".join(symbols[byte] for byte in each) for each in _cut(script.encode(), taken)]
        tokens = [spellings.setdefault(piece, STOP + 1 + len(spellings)) for piece in pieces]
        successors |= pairwise([ord(cue), *tokens])

    write_tokenizer(folder, STOP + 1, adds_start_token=False)
    tokenizer = read_json(folder / "tokenizer.json")
    tokenizer["model"]["vocab"] |= spellings
    write_json(folder / "tokenizer.json", tokenizer)
    settings = read_json(folder / "tokenizer_config.json")
    write_json(folder / "tokenizer_config.json", {**settings, "chat_template": template})
    sizes = dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size"], _SIZE)
    sizes |= {"num_hidden_layers": 1, "num_key_value_heads": 8, "max_position_embeddings": context}
    write_json(folder / "config.json", {**TINY["llama"].config, **sizes})
    _write_weights(folder, successors)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--says", action="append", help="instead, write FOLDER/0, FOLDER/1…, each to say one text"
    )
    options = parser.parse_args()
    for index, text in enumerate(options.says or []):
        (options.folder / str(index)).mkdir()
        write_scripted_model(options.folder / str(index), {"\n": text}, _ONE_SCRIPT_TEMPLATE)
    if not options.says:
        write_scripted_model(options.folder, _SCRIPTS, _TEMPLATE)
