"""Small random damage to a good input: to its text, to its bytes, or to one value of its JSON."""

import json
import re

_WORDS = [
    *(
        "",
        "0",
        "-1",
        "1",
        "3",
        "65536",
        "2147483648",
        "9" * 30,
        "9" * 5000,
        "1e999",
        "nan",
        "inf",
        "0x10",
        "1.5",
        "1_0",
    ),
    *("true", "null", "~", "'", '"', "[", "]", "{", "}", ",", ":", "=", "#", "&a", "*a", "!!set", "? ", "\\", "../x"),
    *("\0", "\n", "\t", " ", "\u00b2", "\u0663", "\ufeff", "2001-13-45", "[[1]]", "{a: 1}", "[" * 1100),
]
_VALUES = [
    *(None, True, 0, -1, 1, 3, 1024, 2**31, 10**400, 0.5, float("inf"), float("nan")),
    *("", "x", "mk", "k", "f64", "e2m1", "../x", "\0", "\ud800", [], [[]], [0], ["a", "b"], {}, {"a": {}}),
]


def damaged_text(chance, text):
    tokens = re.findall(r"[\w.]+|.", text, re.DOTALL)
    for _ in range(chance.choice((1, 1, 2, 4))):
        at = chance.randrange(len(tokens))
        tokens[at] = chance.choice((chance.choice(_WORDS), chance.choice(tokens), tokens[at] + chance.choice(_WORDS)))
    return "".join(tokens)


def damaged_bytes(chance, content):
    if chance.random() < 0.2:
        return content[: chance.randrange(len(content))]
    content, used = bytearray(content), [place for place, byte in enumerate(content) if byte]
    for place in chance.sample(used, chance.choice((1, 2, 16))):
        content[place] = chance.randrange(256)
    return bytes(content)


def _places(node):
    children = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    for key, child in children:
        yield node, key
        yield from _places(child)


def damaged_value(chance, text):
    document = json.loads(text)
    places = list(_places(document))
    by_key = {}  # A field that occurs once is as likely to be hit as one that occurs a hundred times.
    for node, key in places:
        by_key.setdefault(key if isinstance(key, str) else None, []).append((node, key))
    (node, key), (other, its_key) = chance.choice(chance.choice(list(by_key.values()))), chance.choice(places)
    if chance.random() < 0.15:
        del node[key]
    else:
        node[key] = json.loads(json.dumps(other[its_key])) if chance.random() < 0.3 else chance.choice(_VALUES)
    return json.dumps(document)


def damaged_json(chance, text):
    """Mostly still JSON, since little else gets past the first line of a reader."""
    return (damaged_text if chance.random() < 0.1 else damaged_value)(chance, text)
