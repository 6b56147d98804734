"""Varied JSON Schemas, from a seed."""

from collections.abc import Callable
from random import Random

from reference.shapes import Json

_NAMES = ["name", "age", "city", "tags", "price", "id", "größe", 'say "hi"', "a/b", "notes", "名前"]
_PATTERNS = [r"^[A-Z]{2}-[0-9]{3}$", r"^#[0-9a-f]{6}$", r"^(yes|no|maybe)$", r"^[a-z]{1,8}\.txt$"]
# Those that jsonschema checks with no further package.
_FORMATS = ["date", "uuid", "ipv4", "ipv6", "email"]
_VALUES = ["red", "green", "", "two\nlines", "naïve", 0, -1.5, True, None, [1, 2], {"k": "v"}]

_TREE: Json = {
    "type": "object",
    "properties": {
        "value": {"type": "integer", "minimum": 0, "maximum": 99},
        "children": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2},
    },
    "required": ["value"],
    "additionalProperties": False,
}


def _string(random: Random) -> Json:
    shortest = random.randrange(6)
    options: list[Json] = [
        {},
        {"maxLength": random.randrange(1, 40)},
        {"minLength": shortest, "maxLength": shortest + random.randrange(12)},
        {"pattern": random.choice(_PATTERNS)},
        {"format": random.choice(_FORMATS)},
    ]
    return {"type": "string", **random.choice(options)}


def _number(random: Random) -> Json:
    low = random.randrange(-1000, 1000)
    high = low + random.randrange(10, 5000)
    options: list[Json] = [
        {"type": "integer"},
        {"type": "number"},
        {"type": "integer", "minimum": low, "maximum": high},
        {"type": "integer", "exclusiveMinimum": low, "exclusiveMaximum": high},
        {"type": "integer", "minimum": low, "maximum": high, "multipleOf": random.randrange(2, 8)},
        {"type": "number", "minimum": low / 4, "maximum": high / 4},
    ]
    return random.choice(options)


def _literal(random: Random) -> Json:
    options: list[Json] = [
        {"type": "boolean"},
        {"type": ["boolean", "null"]},
        {"enum": random.sample(_VALUES, 3)},
        {"const": random.choice(_VALUES)},
    ]
    return random.choice(options)


def _array(random: Random, item: Callable[[], Json]) -> Json:
    if random.random() < 0.25:
        return {"type": "array", "prefixItems": [item(), item()], "items": False, "minItems": 2}
    fewest = random.randrange(3)
    return {"type": "array", "items": item(), "minItems": fewest, "maxItems": fewest + 2}


def _object(random: Random, item: Callable[[], Json]) -> Json:
    names = random.sample(_NAMES, random.randrange(1, 5))
    return {
        "type": "object",
        "properties": {name: item() for name in names},
        "required": [name for name in names if random.random() < 0.7],
        "additionalProperties": _literal(random) if random.random() < 0.1 else False,
    }


def _tagged(random: Random, item: Callable[[], Json]) -> Json:
    def variant(tag: str) -> Json:
        properties = {"kind": {"const": tag}, random.choice(_NAMES): item()}
        closed = {"required": list(properties), "additionalProperties": False}
        return {"type": "object", "properties": properties, **closed}

    return {"oneOf": [variant("cat"), variant("dog")]}


def _value(random: Random, depth: int) -> Json:
    def item() -> Json:
        return _value(random, depth - 1)

    if depth == 0 or random.random() < 0.6:
        return random.choice([_string, _number, _literal])(random)
    if random.random() < 0.3:
        return random.choice([{"anyOf": [item(), {"type": "null"}]}, {"$ref": "#/$defs/tree"}])
    return random.choice([_array, _object, _tagged])(random, item)


def schema(seed: int) -> Json:
    """Most are objects, as those of real clients are."""
    random = Random(seed)
    root = _value(random, 2) if seed % 5 == 0 else _object(random, lambda: _value(random, 2))
    return {**root, "$defs": {"tree": _TREE}} if "$ref" in str(root) else root
