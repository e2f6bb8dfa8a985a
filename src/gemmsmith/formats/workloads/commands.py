"""The commands of hipblaslt-bench and rocblas-bench in shell text, as logs and scripts have them.

    cd build && ./hipblaslt-bench -m 96 --transA "T" > out.txt 2>&1  # One command, with two flags.

Nothing is run or expanded, so a command that takes its problem from a variable is refused.
"""

import functools
import re
from collections.abc import Iterator

from gemmsmith.errors import InvalidInput
from gemmsmith.formats.workloads.flags import OF_THE_RUN, SYNONYMS
from gemmsmith.formats.workloads.lines import Lines

Pairs = list[tuple[str, str]]

PROGRAM = re.compile(
    r"""(hipblaslt|rocblas)-bench(?:\.exe)?["']?(?:\s+(?=[-\\^`\u2013\u2014]|["']?\$|["']-)|(?=\\\s*$))"""
)
MAX_CONTINUED_LINES = 1000

_CONTINUED = re.compile(r"[\\^`]\s*$")  # As sh, cmd and PowerShell write it.
_STARTS_WITH_FLAG = re.compile(r"\s*(--[a-z]\w+|-[mnkrfij])([\s=]|$)")
_COMMENT = re.compile(r"(^|\s)#.*")
_PROMPT = re.compile(r"^>\s+(?=-)")  # A terminal shows it before each further line.
_TELLING_FLAG = re.compile(r"--(trans(pose)?[AB]|([abcd]|compute|activation)_type|precision[ =]\w+_[rc]|bias_vector)\b")
_ASSIGNMENT = re.compile(r"""[\s+]*((alias|export|local|readonly) )?\w+=(["'][^"'(`]*|\(["']?[^"'()]*)""")
_SPECIAL = re.compile(r"""["'#;&|<>()$`\\]""")
_QUOTED = r""""[^"]*"|'[^']*'"""
_TOKEN = re.compile(
    rf"""(?P<comment>\#.*)
    | (?P<redirection>(?:\d*|&)[<>]+&?\s*(?:{_QUOTED}|[^\s;&|)])*)
    | (?P<word>(?:{_QUOTED}|\$\([^)]*\)+|\\.|[^\s;&|<>()"'])+)
    | (?P<end>[;&|()])
    | (?P<unclosed>["'])""",
    re.VERBOSE,
)
# These take no value, so a variable after one of them holds further flags.
_SWITCHES = ("flush", "any_stride", "v", "verify", "print_kernel_info", "use_gpu_timer", "c_equal_d", "hmm", "adaptive")


def whole_command(line: str, start: int, lines: Lines) -> str:
    """Join the lines that continue the command at `start`. One that starts with a flag was wrapped as it was pasted."""
    if start and _ASSIGNMENT.fullmatch(line, 0, start):
        raise InvalidInput("the command is kept in a variable or an alias, so give the trace of `bash -x` instead")
    parts = [line[start:]]
    while (is_continued := _is_continued(parts[-1])) or _STARTS_WITH_FLAG.match(lines.peek()):
        if not lines.peek() or len(parts) == MAX_CONTINUED_LINES:
            raise InvalidInput("the command is cut short")
        parts[-1] = _CONTINUED.sub("", parts[-1]) if is_continued else _COMMENT.sub("", parts[-1]).rstrip() + " "
        parts.append(_PROMPT.sub("", next(lines)))
        while _is_comment(parts[-1]) and _is_comment(lines.peek()):
            next(lines)
    following = lines.peek()
    if "-bench" not in following and _TELLING_FLAG.search(following) and not _is_comment(following):
        raise InvalidInput("the command seems to go on in the next line; join the two")
    return line[:start] + "".join(parts)


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith("#")


def _is_continued(line: str) -> bool:
    return line.rstrip().endswith(("\\", " ^", " `")) and not _COMMENT.search(line)


def commands_in(text: str) -> Iterator[tuple[str, Pairs]]:
    """Yield the library and the flags of each command, in lower case."""
    start = 0
    while found := PROGRAM.search(text, start):
        before, rest = text[start : found.end()], text[found.end() :]
        for quote in "\"'":  # The command is itself inside quotes, as after `bash -c`.
            if before.count(quote) % 2 and rest.count(quote) % 2:
                rest = rest.partition(quote)[0]
        words, length = _words(rest) if _SPECIAL.search(rest) else (rest.lower().split(), len(rest))
        yield found[1], _pairs(words)
        start = found.end() + length


def _words(text: str) -> tuple[list[str], int]:
    """Return the words of the first command in `text`, and where it ends."""
    words: list[str] = []
    for token in _TOKEN.finditer(text):
        if token.lastgroup == "unclosed":
            raise InvalidInput("a quote in the command is not closed")
        if token.lastgroup == "end":
            return words, token.end()
        if token.lastgroup == "word":
            words.append(re.sub(r"""["'\\]""", "", token[0]).lower())
    return words, len(text)


def _pairs(words: list[str]) -> Pairs:
    pairs: Pairs = []
    key = ""  # The flag that may still take a value.
    for word in words:
        name, value = _flag_in(word) if word[:1] == "-" else ("", word)
        if name:
            if key:
                pairs.append((key, "true"))
            key = name
            if not value:
                continue
        if ("$" in value or "`" in value) and (key not in OF_THE_RUN or key in _SWITCHES):
            raise InvalidInput("the command uses a shell variable, so give the trace of `bash -x` instead")
        if not key:
            raise InvalidInput(f"the command has {value!r:.24} where a flag belongs")
        pairs.append((key, value))
        key = ""
    return [*pairs, (key, "true")] if key else pairs


@functools.lru_cache(maxsize=256)
def _flag_in(word: str) -> tuple[str, str]:
    """Return the name and the value in a word that starts with a dash. A negative number has no name."""
    name, _, value = word.lstrip("-").partition("=")
    if not name[:1].isalpha() or name in ("inf", "nan"):
        return "", word
    return SYNONYMS.get(name, name), value
