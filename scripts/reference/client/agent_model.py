"""Writes a scripted model that calls the tool that its user names, and then reports the result."""

import argparse
import json
from pathlib import Path

from reference.client.scripted_model import write_scripted_model

THOUGHT = "I need a tool."
GREETING = "Hello there."
FORECAST = "Oslo has 9 °C."
PLACE = {"city": "Oslo"}
PATCH = '*** Begin\n+ "quoted"\n*** End'

# By the names under which the model sees the tools.
_CALLS: dict[str, dict[str, str]] = {
    "weather": PLACE,
    "maps__weather": PLACE,
    "apply_patch": {"input": PATCH},
    "tool_search": {"query": "rain"},
    "final_result": PLACE,
}


def _call(name: str) -> str:
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': _CALLS[name]})}\n</tool_call>"


_SCRIPTS = {str(index): _call(name) for index, name in enumerate(_CALLS)} | {
    "T": f"<think>\n{THOUGHT}\n</think>\n\n{_call('weather')}",
    "G": GREETING,
    "J": json.dumps(PLACE),
    "F": FORECAST,
    "?": "The call or its result was lost.",
}

# As strict as real templates: one system message, and arguments that are a mapping.
_TEMPLATE = """
{%- if tools %}<|start|>tools {% for tool in tools %}{{ tool | tojson }}{% endfor %}
Call one as <tool_call>{"name": NAME, "arguments": OBJECT}</tool_call><|end|>{% endif %}
{%- set seen = namespace(asked='', call=none, result=none) %}
{%- for message in messages %}
    {%- if message.role == 'system' and not loop.first %}{{ raise_exception('late') }}{% endif %}
    {{- '<|start|>' + message.role + ' ' + message.content }}
    {%- for call in message.tool_calls or [] %}
        {%- set seen.call = call %}
        {%- set shown = {'name': call.function.name, 'arguments': call.function.arguments} %}
        {%- if shown.arguments is not mapping %}{{ raise_exception('broken') }}{% endif %}
        {{- '<tool_call>\\n' + shown | tojson + '\\n</tool_call>' }}
    {%- endfor %}<|end|>
    {%- if message.role == 'user' %}{% set seen.asked = seen.asked + message.content %}{% endif %}
    {%- if message.role == 'tool' %}{% set seen.result = message %}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant
    {%- set cue = namespace(is='J' if 'as JSON' in seen.asked else 'G') %}
    {%- for name in NAMES %}
        {%- set offered = (tools or []) | map(attribute='function') | map(attribute='name') %}
        {%- if name in offered | list and 'Use ' + name in seen.asked %}
            {%- set cue.is = loop.index0 | string %}
        {%- endif %}
    {%- endfor %}
    {%- if seen.result and '9 degrees' in seen.result.content %}
        {{- 'F' if seen.result.tool_call_id == seen.call.id else '?' }}
    {%- elif cue.is == '0' and enable_thinking is not false %}T
    {%- else %}{{ cue.is }}{% endif %}
{%- endif %}""".replace("NAMES", json.dumps(list(_CALLS)))

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    write_scripted_model(parser.parse_args().folder, _SCRIPTS, _TEMPLATE)
