"""Asserts and dumps: what a kernel leaves in the report buffer, and reading that on the host.

The buffer is 32-bit words. The first counts the words that dumps have asked for, and then each site has
three: its failures, and the work-group and thread of the first. A dump appends a record for each thread:
site, work-group, thread, values.
"""

import functools
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gemmsmith import ir
from gemmsmith.errors import DeviceError
from gemmsmith.ir import I64, PRED, Pointer
from gemmsmith.lang.tracing import HEAD_WORDS, Site, current, expect, statement, users_line
from gemmsmith.lang.values import Elementwise, Fragment, Scalar, values_of
from gemmsmith.problem.dtypes import Array

REPORT, RECORDS, CAPACITY = "report.sites", "report.records", "report.capacity"
MAX_DUMP_BYTES = 2**30
_NUMPY_TYPES = {ir.I32: np.int32, ir.F32: np.float32, ir.F64: np.float64}


class CheckFailed(DeviceError):
    """A `lang.check` did not hold. `dumps` has what the launch dumped."""

    dumps: Sequence["Dump"] = ()


@dataclass(frozen=True)
class Dump:
    """What one work-group held on one visit to a `lang.dump`."""

    label: str
    line: str
    group: tuple[int, int]
    visit: int
    values: np.ma.MaskedArray[Any, Any] = field(repr=False)  # A tile, or a number for each thread that came.


def _word(buffer: str, index: ir.Operand) -> Pointer:
    return Pointer(ir.window(ir.param(buffer, I64)), index * 4)


def check(condition: Elementwise | bool, message: str = "the check failed") -> None:
    """Assert a condition. The kernel runs on, and the launch then raises `CheckFailed` with this line."""
    statement()
    sites = current().sites
    holds = functools.reduce(operator.and_, values_of(condition, PRED))
    slot = 1 + HEAD_WORDS * len(sites)
    sites.append(Site(users_line(), expect(message, str, "the message")))
    with ir.when(~holds):
        earlier = ir.atomic("add", _word(REPORT, slot), ir.constant(1))
        for place, value in enumerate((ir.group_id(), ir.thread_id()), 1):
            ir.store(_word(REPORT, slot + place).masked(earlier.eq(0)), value, 4)


def dump(label: str, value: Elementwise) -> None:
    """Record a fragment or a scalar. The launch returns the records."""
    statement()
    sites = current().sites
    layout = value._layout if isinstance(value, Fragment) else None
    shown = value if isinstance(value, Fragment) else expect(value, Scalar, "a dumped value that is no Fragment")
    values = [ir.select(each, 1, 0) if each.type is PRED else each for each in shown._values()]
    site = Site(users_line(), expect(label, str, "the label"), values[0].type, layout)
    record = [ir.constant(len(sites)), ir.group_id(), ir.thread_id()]
    record += [ir.extract(each, word) for each in values for word in range(each.type.words)]
    sites.append(site)
    start = ir.atomic("add", _word(REPORT, 0), ir.constant(site.words))
    with ir.when((start >= 0) & (start <= ir.param(CAPACITY) - site.words)):
        for place, word in enumerate(record):
            ir.store(_word(RECORDS, start) + 4 * place, word, 4)


class Report:
    """The host's side of one launch's buffer."""

    def __init__(self, sites: Sequence[Site], dump_bytes: int, threads: int, groups_across: int) -> None:
        self.sites, self.threads, self.across = sites, threads, groups_across
        self.capacity = dump_bytes // 4 if any(site.type for site in sites) else 0
        self.arrays = {
            REPORT: np.zeros(1 + HEAD_WORDS * len(sites), np.int32),
            RECORDS: np.zeros(max(1, self.capacity), np.int32),
        }

    def read(self) -> list[Dump]:
        wanted = int(self.arrays[REPORT].view(np.uint32)[0])
        dumps = self._dumps(wanted) if wanted <= self.capacity else []
        failures = self.arrays[REPORT][1:].reshape(-1, HEAD_WORDS).tolist()
        for site, (count, group, thread) in zip(self.sites, failures, strict=True):
            if count:
                where = f"{count} times; first in thread {thread} of work-group {divmod(group, self.across)}"
                error = site.line.blamed(CheckFailed, f"{site.text} ({where})")
                error.dumps = dumps
                raise error
        if wanted > self.capacity:
            raise next(site for site in self.sites if site.type).line.blamed(
                DeviceError, f"dumps need {4 * wanted} bytes; raise dump_bytes, or dump less under `lang.when`"
            )
        return dumps

    def _records(self, end: int) -> Iterator[tuple[int, int, int, Array]]:
        words, start = self.arrays[RECORDS], 0
        while start < end:
            number, group, thread = words[start : start + HEAD_WORDS].tolist()
            site = self.sites[number]
            assert site.type
            yield number, group, thread, words[start + HEAD_WORDS : start + site.words].view(_NUMPY_TYPES[site.type])
            start += site.words

    def _dumps(self, end: int) -> list[Dump]:
        visits, found = Counter[tuple[int, int, int]](), dict[tuple[int, int, int], Dump]()
        for number, group, thread, values in self._records(end):
            site, visit = self.sites[number], visits[number, group, thread]
            visits[number, group, thread] += 1
            layout = site.layout
            if (key := (group, number, visit)) not in found:
                shape = (layout.extent("m"), layout.extent("n")) if layout else (self.threads,)
                blank = np.ma.MaskedArray(np.zeros(shape, values.dtype), mask=True)
                found[key] = Dump(site.text, str(site.line), divmod(group, self.across), visit, blank)
            if layout:
                place = tuple(np.add(layout.offsets(axis), layout.origin(axis, thread)) for axis in "mn")
                found[key].values[place] = values
            else:
                found[key].values[thread] = values[0]
        return [found[key] for key in sorted(found)]
