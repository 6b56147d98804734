"""Near-valid tasks of the strict schema."""

import json

from reference.schema.near_valid import FLAGS, NearValid, Writer


class NearStrict(NearValid):
    # Either one ends a task's chance to be valid, so both are rare.
    _REPEAT_RATE = 0.005
    _UNKNOWN_RATE = 0.02

    def _name(self) -> str:
        return self._one_of("", "c")() if self._chance(0.05) else self._one_of("a", "b", "é")()

    def _schema(self) -> str:
        """Mostly any object, and otherwise one within a step of a limit."""
        if self._chance(0.9):
            return self._free()
        step = self._random.randint(-1, 1)
        if self._chance(0.5):
            leaf = self._random.choice(["[]", "{}", "[1]", '{"b": null}'])
            return '{"a": ' + "[" * (30 + step) + leaf + "]" * (30 + step) + "}"
        if self._chance(0.5):
            inner = {"properties": dict.fromkeys(map(str, range(1022 + step)), 0)}
            return json.dumps({"properties": {"a": [inner], "b": {"properties": ["c"]}}})
        odd = r'[1e2, 1e22, -0, NaN, -1e999, "\u00e9\n\u0001\/\u007f", true, null, {}]'
        text = '{"a": 1, "b": ' + odd + ', "a": "%s"}'
        compact = json.dumps(json.loads(text % ""), ensure_ascii=False, separators=(",", ":"))
        return text % ("x" * (65536 - len(compact.encode()) + step))

    def _described(self, required: dict[str, Writer], optional: dict[str, Writer]) -> str:
        strict = self._one_of(*FLAGS, *[False] * 12, True, 0, 1.0)
        optional = optional | {"description": self._string, "strict": strict}
        return self._object(required | {"name": self._name}, optional, 0.5)

    def _typed(self, kind: str, body: Writer) -> str:
        return self._object({"type": self._one_of(kind), kind: body}, {}, 0)

    def _tool(self) -> str:
        return self._typed("function", lambda: self._described({}, {"parameters": self._schema}))

    def _tool_choice(self) -> str:
        if self._chance(0.3):
            return self._typed("function", lambda: self._object({"name": self._name}, {}, 0))
        return self._one_of("none", "none", "auto", "auto", "required", None)()

    def _response_format(self) -> str:
        if self._chance(0.5):
            return self._typed("json_schema", lambda: self._described({"schema": self._schema}, {}))
        kind = self._one_of("json_object", "json_object", "json_schema", "text")
        return self._object({"type": kind}, {"json_schema": self._free}, 0.1)

    def _quantization(self) -> str:
        def arguments() -> str:
            return self._object({}, {"dequantize": self._one_of(False, None)}, 0.2)

        return self._object({"quant_method": self._name, "quant_kwargs": arguments}, {}, 0)

    def _seldom(self, write: Writer) -> Writer:
        return lambda: write() if self._chance(0.25) else "null"

    def _keys(self) -> tuple[dict[str, Writer], dict[str, Writer]]:
        required, optional = super()._keys()
        if self._chance(0.98):
            del optional["quantize_bits"]
        return required | {"version": self._name}, optional | {
            "revision": self._name,
            "tools": self._list(self._tool),
            "tool_choice": self._tool_choice,
            "response_format": self._seldom(self._response_format),
            "quantization_config": self._seldom(self._quantization),
        }
