"""YAML as plain values that remember their lines.

The values are built straight from the parser's events. That constructs no object that a tag names, stops
at a limit before reading on, and is several times faster than a loader that builds nodes first.
"""

import re
import reprlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import count
from operator import itemgetter
from pathlib import Path
from typing import Any

import yaml

from gemmsmith.collector import paused_collector
from gemmsmith.errors import InvalidInput, unknown
from gemmsmith.formats.tensile.runs import RUN_TAG, Runs

MAX_BYTES = 512 * 2**20
MAX_DEPTH = 32
MAX_ALIASED_VALUES = 5_000_000

_WORDS = {
    spelling: value
    for value, words in ((True, "true yes on"), (False, "false no off"), (None, "null ~"))
    for word in words.split()
    for spelling in (word, word.title(), word.upper())
} | {"": None}
_INTEGER = re.compile(r"[-+]?[0-9][0-9_]{0,30}")
_REAL = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_HEXADECIMAL = re.compile(r"0x[0-9a-fA-F]{1,16}")
_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map", "python/tuple")}
_PARSER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NO_KEY = object()
_SLIPS = {
    b"\t": "YAML is indented with spaces, never tabs",
    "\N{NO-BREAK SPACE}".encode(): "replace the no-break space here with a plain one",
    b"```": "remove the lines of backticks",
}


class Map(dict[Any, Any]):
    """A YAML map, which can say where each of its keys is."""

    __slots__ = ("line", "lines", "path")

    def __init__(self, path: Path, line: int) -> None:
        self.path, self.line = path, line
        self.lines: dict[Any, int] = {}

    def error(self, message: object, key: object = None) -> InvalidInput:
        return InvalidInput(f"{self.path}, line {self.lines.get(key, self.line) + 1}: {message}")

    @contextmanager
    def at(self, key: object = None) -> Iterator[None]:
        """Put the place in front of bad input that is found inside."""
        try:
            yield
        except InvalidInput as error:
            if str(error).startswith(f"{self.path}, line"):
                raise
            raise self.error(error, key) from error

    def only(self, what: str, names: Collection[str]) -> None:
        for key in self:
            if key not in names:
                raise self.error(unknown(what, str(key)[:80], names), key)

    def section(self, key: str) -> "Map":
        """An absent or null section is an empty one."""
        value = self.get(key)
        if value is not None and not isinstance(value, Map):
            raise self.error(f"{key} must be a map of names to values, not {shown(value)}", key)
        return value or Map(self.path, self.lines.get(key, self.line))

    def listed(self, key: str) -> list[Any]:
        value = self.get(key)
        if value is not None and not isinstance(value, list):
            raise self.error(f"{key} must be a list, not {shown(value)}", key)
        return value or []

    def maps(self, key: str) -> list["Map"]:
        items = [item for item in self.listed(key) if item is not None]
        for item in items:
            if not isinstance(item, Map):
                raise self.error(f"each item of {key} must be `Name: value`, not {shown(item)}", key)
        return items

    def choice(self, key: str, options: tuple[Any, ...]) -> Any:
        """The first option is the default."""
        value = self.get(key)
        if value is not None and value not in options:
            hint = ", without quotes" * (str(value).title() in map(str, options) and not isinstance(options[0], str))
            raise self.error(f"{key} is {shown(value)}; it takes {', '.join(map(repr, options))}{hint}", key)
        return options[0] if value is None else options[options.index(value)]

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.choice(key, (default, not default)))

    def integer(self, key: str, default: int) -> int:
        value = default if self.get(key) is None else self[key]
        if not isinstance(value, int):
            raise self.error(f"{key} must be a whole number, not {shown(value)}", key)
        return int(value)


def shown(value: object) -> str:
    return reprlib.repr(dict(value) if isinstance(value, dict) else value)


def load(path: Path) -> Any:
    builder = _Builder(path)
    text = builder.runs.rest
    try:
        with paused_collector():
            return builder.build(_PARSER(text))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        within = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        nearby = b"\n".join(text.split(b"\n", line)[max(line - 2, 0) : line])
        hint = next((f"; {advice}" for mark, advice in _SLIPS.items() if mark in nearby), "")
        raise InvalidInput(f"{path}, line {line}: this is not valid YAML: {error.problem}{within}{hint}") from error
    except yaml.reader.ReaderError as error:
        line = text.count(b"\n", 0, error.position) + 1
        raise InvalidInput(f"{path}, line {line}: this is not text ({error.reason}); save it as UTF-8") from error


def _bytes_of(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            size = path.stat().st_size  # Of a pipe, zero.
            if size <= MAX_BYTES and len(text := file.read(size or MAX_BYTES + 1)) <= MAX_BYTES:
                return text
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}; check the path") from error
    raise InvalidInput(f"{path} is larger than the limit of {MAX_BYTES // 2**20} MiB; split it")


def line_of(path: Path, place: list[int]) -> int:
    """Return the line, from zero, of a value given by its position at each level.

    Lists keep none, so the file is reread.
    """
    here = [0]
    with path.open("rb") as file:
        for event in yaml.parse(file, _PARSER):
            if isinstance(event, yaml.NodeEvent) and here[1:] == place:
                return int(event.start_mark.line) if event.start_mark else 0
            if isinstance(event, yaml.CollectionStartEvent):
                here.append(0)
                continue
            if isinstance(event, yaml.CollectionEndEvent):
                here.pop()
            here[-1] += 1
    return 0


class _Scalars(dict[str, Any]):
    """Unquoted text to its value. Files repeat a few thousand words and numbers."""

    def __missing__(self, text: str) -> Any:
        if _INTEGER.fullmatch(text):
            self[text] = int(text.replace("_", ""))
        elif len(text) < 64 and _REAL.fullmatch(text):
            return float(text)
        else:
            self[text] = int(text, 16) if _HEXADECIMAL.fullmatch(text) else text
        return self[text]


class _Builder:
    def __init__(self, path: Path) -> None:
        self.path, self.aliased, self.scalars = path, 0, _Scalars(_WORDS)
        self.runs = Runs(_bytes_of(path), self.scalars.__getitem__)
        self.anchors: dict[str, Any] = {}
        self.extents: dict[int, tuple[int, int]] = {}

    def error(self, event: Any, message: str) -> InvalidInput:
        return InvalidInput(f"{self.path}, line {event.start_mark.line + 1}: {message}")

    def build(self, parser: Any) -> Any:
        scalars, documents = self.scalars, list[Any]()
        outer: list[tuple[Any, Any, str | None]] = []
        current: Any = documents
        key: Any = _NO_KEY
        scalar, sequence, sequence_end = yaml.ScalarEvent, yaml.SequenceStartEvent, yaml.SequenceEndEvent
        for event in iter(parser.get_event, None):
            kind = type(event)
            if kind is scalar:
                if event.tag == RUN_TAG and key is _NO_KEY and self.spliced(event, current, parser):
                    continue
                value = scalars[event.value] if event.implicit[0] else self.quoted(event)
                anchor = event.anchor
            elif kind is sequence or kind is yaml.MappingStartEvent:
                if event.tag or len(outer) >= MAX_DEPTH:
                    self.check_opening(event, len(outer))
                outer.append((current, key, event.anchor))
                current = [] if kind is sequence else Map(self.path, event.start_mark.line)
                key = _NO_KEY
                continue
            elif kind is sequence_end or kind is yaml.MappingEndEvent:
                value = current if kind is sequence_end or "<<" not in current else self.merged(current)
                current, key, anchor = outer.pop()
            elif kind is yaml.AliasEvent:
                value, anchor = self.alias(event, len(outer)), None
            elif kind is yaml.DocumentStartEvent and any(documents):
                if not isinstance(after := parser.peek_event(), scalar) or after.value:
                    raise self.error(event, "a second YAML document starts here; give each a file of its own")
                continue
            else:
                continue
            if anchor:
                self.anchors[anchor] = value
            if type(current) is list:
                current.append(value)
            elif key is not _NO_KEY:
                current[key], key = value, _NO_KEY  # As in Tensile, the last of two equal keys counts.
            elif isinstance(value, list | dict):
                raise self.error(event, "a key must be a name, not a list or a map")
            else:
                key, current.lines[value] = value, event.start_mark.line
        return next(filter(None, documents), None)

    def spliced(self, event: Any, holder: list[Any] | Map, parser: Any) -> bool:
        """Say whether the event stood for a run, which is now in `holder`."""
        if isinstance(holder, list):
            holder += (rows := self.runs.rows(event.value) or [])
            return bool(rows)
        if pairs := self.runs.pairs(event.value):
            holder.update(pairs)
            holder.lines.update(zip(map(itemgetter(0), pairs), count(event.start_mark.line)))
            if not isinstance(parser.get_event(), yaml.ScalarEvent):  # The stand-in's value, unless a user typed it.
                return False
        return bool(pairs)

    def quoted(self, event: Any) -> Any:
        self.check_opening(event, 0)
        return self.scalars[event.value] if event.tag and not event.tag.endswith("str") else event.value

    def check_opening(self, event: Any, depth: int) -> None:
        if event.tag and event.tag not in _TAGS:
            raise self.error(event, f"the tag {event.tag!r:.80} is not read; use plain values, lists and maps")
        if depth >= MAX_DEPTH:
            raise self.error(event, f"lists and maps are nested past the limit of {MAX_DEPTH} levels")

    def alias(self, event: Any, depth: int) -> Any:
        if event.anchor not in self.anchors:
            raise self.error(event, f"the alias {event.anchor!r:.40} must come after the whole of its anchor")
        value = self.anchors[event.anchor]
        values, height = self.extent(value)
        self.aliased += values
        if self.aliased > MAX_ALIASED_VALUES:
            raise self.error(event, f"aliases expand past the limit of {MAX_ALIASED_VALUES:,} values")
        if depth + height > MAX_DEPTH:
            raise self.error(event, f"aliases nest lists and maps past the limit of {MAX_DEPTH} levels")
        self.anchors[f" {id(value)}"] = value  # Kept alive, as its id is a key of `extents`.
        return value

    def extent(self, value: Any) -> tuple[int, int]:
        """Return the values and levels that it would have with its aliases written out."""
        if not isinstance(value, list | dict):
            return 1, 0
        if id(value) not in self.extents:
            parts = [self.extent(item) for item in (value.values() if isinstance(value, dict) else value)]
            self.extents[id(value)] = 1 + sum(n for n, _ in parts), 1 + max((h for _, h in parts), default=0)
        return self.extents[id(value)]

    def merged(self, own: Map) -> Map:
        sources = own.pop("<<")
        for source in sources if isinstance(sources, list) else [sources]:
            if not isinstance(source, Map):
                raise own.error(f"<< merges maps, not {shown(source)}", "<<")
            for key in [key for key in source if key not in own]:
                own[key], own.lines[key] = source[key], source.lines[key]
        return own
