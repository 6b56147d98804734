"""Writes a tiny model that behaves like a current chat model, its tasks and their outcomes.

The model doubles its BOS, has several end tokens, samples by default and shows tools.
"""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from reference.checkpoint import write_model
from reference.files import read_json, write_json
from reference.generate import Reference
from reference.releases import V3_5
from reference.shapes import END, PAD, STOP, TINY, Json
from reference.stock import apply_stock_settings
from reference.tasks import task, write_tasks

_TEMPLATE = """{{ bos_token }}{% for tool in tools or [] %}{{ tool|tojson }}
{% endfor %}
{% for message in messages %}{{ message.role }}: {{ message.content }}
{% for call in message.tool_calls or [] %}{{ call.name }} {{ call.arguments }}
{% endfor %}
{% endfor %}
{{ speaker|default('assistant') }}:"""

# Few tokens are left to choose from, so that rows soon meet an end token or a stop string.
_ENDS = [STOP, END]
_ALLOWED = [*b"abcdefgh", *range(300, 308), *_ENDS]
_GENERATION = {
    "eos_token_id": _ENDS,
    "pad_token_id": PAD,
    "do_sample": True,
    "temperature": 3.0,
    "top_p": 0.98,
    "suppress_tokens": [token for token in range(320) if token not in _ALLOWED],
}


class ChatReference(Reference):
    """Also hands tools to the template, and the tokenizer to `generate` for stop strings."""

    def __init__(self, model: Path) -> None:
        super().__init__(str(model), "float32", V3_5, "cpu", tensor_parallel=False)
        self.model.generate = partial(self.model.generate, tokenizer=self.tokenizer)

    def _prompt(self, task: Json) -> dict[str, torch.Tensor]:
        text = self.tokenizer.apply_chat_template(
            task["messages"],
            tools=task.get("tools"),
            add_generation_prompt=True,
            tokenize=False,
            **task.get("template_args", {}),
        )
        tokens = torch.tensor([self.tokenizer.encode(text)])
        return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def _tasks(model: Path) -> dict[str, Json]:
    ask = partial(task, model, "float32", "Name a river.", max_new_tokens=24)
    limits = {"z": 1e-7, "maximum": 2**64 + 1, "é": [1.0, None, "<'>"]}
    tools = {
        "tools": [{"name": "depth", "parameters": limits}],
        "template_args": {"speaker": "guide"},
        "messages": [
            {
                "role": "assistant",
                "content": "",
                "tool_calls": [{"name": "f", "arguments": limits}],
            },
            {"role": "tool", "content": "4 m", "tool_call_id": "c1"},
        ],
    }
    tasks = {"greedy": ask(do_sample=False), "tools": ask(1) | tools}
    tasks |= {f"default-{seed}": ask(seed, num_return_sequences=1 + seed % 3) for seed in range(9)}
    strings = [
        ["a"],
        ["b ", "cd", "1 w"],
        ["w30"],
        [":a", ":b", ": w", "h"],
        ["<|stop|>", "e"],
        [""],
    ]
    for seed, stop_strings in enumerate(strings * 2):
        rows = 1 if seed < len(strings) else 4
        tasks[f"stop-{seed}"] = ask(seed, num_return_sequences=rows, stop_strings=stop_strings)
    return tasks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.resolve()
    model = folder / "model"
    write_model(model, replace(TINY["llama"], generation=_GENERATION, adds_start_token=True))
    (model / "chat_template.jinja").write_text(_TEMPLATE, encoding="utf-8")

    apply_stock_settings()
    torch.set_num_threads(1)
    reference = ChatReference(model)
    paths = write_tasks(folder / "tasks", _tasks(model))
    outcomes = [{"task": str(path), **reference.run(read_json(path))} for path in paths]
    if not set(_ENDS) <= {outcome["tokens"][0][-1] for outcome in outcomes}:
        raise ValueError("an end token ends no task")
    write_json(folder / "expected.json", outcomes)


if __name__ == "__main__":
    main()
