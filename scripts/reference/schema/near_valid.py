"""Writes tasks as text, since repeated keys and broken syntax have no other form."""

import json
from collections.abc import Callable
from random import Random

Writer = Callable[[], str]

_NUMBERS = [
    *["0", "-0", "1", "4", "8", "-3", "0.0", "-0.0", "1.0", "4.0", "0.7", "1e2", "1E+0", "5e-324"],
    *["1e18", "1e19", "9.223372036854775e18", "-9.223372036854775808e18", "1e999", "1e-999"],
    *["NaN", "Infinity", "-Infinity", "true", "false"],
]
_NOT_JSON = ["01", "1.", ".5", "+1", "-", "1e", "-NaN", "nan", "True", "'a'", "[1,]", "{,}", ""]
_BROKEN_ESCAPES = [r"\ud800", r"\udc00", r"\ud800\u0041", r"\u+041", r"\u12", r"\x41", "\t"]
_TEXT = [
    "a",
    "é",
    "🚀",
    " ",
    "\x7f",
    r"\n",
    r"\/",
    r"\"",
    r"\\",
    r"\b\f",
    r"\u0000",
    r"\uD83D\ude80",
]
_NUMERALS = [*"000011559___..--+ e", ".0", "\u2003", "\x1c", "\u0665", "inf", "NaN", "inity"]
FLAGS = ["0", "1", "t", "F", "y", "N", "TRUE", "false", "Yes", "no", "oN", "off", " 1", "1.0"]


class NearValid:
    _REPEAT_RATE = 0.2
    _UNKNOWN_RATE = 0.1

    def __init__(self, seed: int) -> None:
        self._random = Random(seed)

    def _chance(self, probability: float) -> bool:
        return self._random.random() < probability

    def _joined(self, pieces: list[str], most: int) -> str:
        return "".join(self._random.choices(pieces, k=self._random.randint(0, most)))

    def _one_of(self, *values: object) -> Writer:
        return lambda: json.dumps(self._random.choice(values))

    def _string(self) -> str:
        broken = self._random.choice(_BROKEN_ESCAPES) if self._chance(0.005) else ""
        return f'"{self._joined(_TEXT, 3)}{broken}{self._joined(_TEXT, 3)}"'

    def _long_number(self) -> str:
        length = self._random.choice([16, 17, 18, 19, 20, 38, 39, 40, 4299, 4300, 4301])
        digits = self._random.choice("19") + self._random.choice("059") * (length - 1)
        return self._random.choice(["", "-"]) + digits + self._random.choice(["", "", ".0"])

    def _number(self) -> str:
        if self._chance(0.25):
            return json.dumps(self._joined(_NUMERALS, 3) + "10"[self._chance(0.5)] + self._tail())
        number = self._long_number() if self._chance(0.15) else self._random.choice(_NUMBERS)
        return f'"{number}"' if self._chance(0.15) else number

    def _tail(self) -> str:
        return self._joined(_NUMERALS, 2)

    def _anything(self) -> str:
        if self._chance(0.02):
            return self._random.choice(_NOT_JSON)
        null, items = self._one_of(None), self._list(self._anything)
        return self._random.choice([self._number, self._string, null, items, self._free])()

    def _slip(self, write: Writer) -> str:
        return self._anything() if self._chance(0.02) else write()

    def _list(self, item: Writer) -> Writer:
        def write() -> str:
            return f"[{', '.join(self._slip(item) for _ in range(self._random.randint(0, 2)))}]"

        return write

    def _object(self, required: dict[str, Writer], optional: dict[str, Writer], rate: float) -> str:
        keys = [key for key in required if self._chance(0.99)]
        keys += [key for key in optional if self._chance(rate)]
        while keys and self._chance(self._REPEAT_RATE):
            keys.append(self._random.choice(keys))
        writers = required | optional
        entries = [f'"{key}": {self._slip(writers[key])}' for key in keys]
        if self._chance(self._UNKNOWN_RATE):
            # Past 16 entries, pydantic picks among repeated keys in another way.
            entries += [
                f'"k{index}":0' for index in range(self._random.choice([1, 12, 13, 14, 15]))
            ]
        self._random.shuffle(entries)
        return "{" + ",\r\n\t".join(entries) + "}"

    def _free(self) -> str:
        return self._object({}, dict.fromkeys(["b", "a", r"\u0061"], self._anything), 0.3)

    def _block(self) -> str:
        kind = self._one_of("text", "image") if self._chance(0.2) else None
        if self._chance(0.5):
            return self._object({"type": kind or self._one_of("text"), "text": self._string}, {}, 0)
        image = {"type": kind or self._one_of("image"), "base64": self._base64}
        return self._object(image, {"text": self._string}, 0.02)

    def _base64(self) -> str:
        if self._chance(0.3):
            return json.dumps(self._joined([*"AAAz9+/==-\n"], 5) + self._joined(["="], 3))
        return self._one_of("AAAA", "Zz+/9w==", "AAB=")()

    def _message(self) -> str:
        content = [self._string, self._list(self._block), self._one_of(None)]
        keys = {
            "role": self._one_of("system", "user", "assistant", "tool"),
            "content": lambda: self._random.choice(content)(),
            "tool_call_id": self._one_of(None, "", "c1"),
            "tool_calls": self._list(self._free),
        }
        return self._object({}, keys, 0.6)

    def _settings(self) -> str:
        integers = ["max_new_tokens", "num_beams", "top_k", "num_return_sequences"]
        floats = ["temperature", "typical_p", "top_p", "min_p", "repetition_penalty"]
        keys: dict[str, Writer] = dict.fromkeys(integers + floats, self._number)
        keys["stop_strings"] = self._list(self._string)
        keys["do_sample"] = self._one_of(*FLAGS, 0, 1, 2, 1.0, -0.0, 0.5, True, False)
        return self._object({}, keys, 0.15)

    def _keys(self) -> tuple[dict[str, Writer], dict[str, Writer]]:
        """A task's required keys, and its optional ones."""
        optional = {
            "tools": self._list(self._free),
            "generation_config": self._settings,
            "template_args": self._free,
            "seed": self._number,
            "dtype": self._one_of("float16", "bfloat16", "float32", "auto"),
            "quantize_bits": self._one_of(4, 8, None, 4, 8, None, 4.0, "8"),
        }
        return {"model": self._string, "messages": self._list(self._message)}, optional

    def task(self) -> str:
        required, optional = self._keys()
        text = self._slip(lambda: self._object(required, optional, 0.4))
        if self._chance(0.05):
            at = self._random.randint(0, len(text))
            noise = self._joined([*'{}[]",:\\ \x0c\ufeff0'], 1)
            return text[:at] + noise + text[at + self._chance(0.5) :]
        return text
