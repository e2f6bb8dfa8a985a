"""The wait counters: queues of operations that have been issued, and that no wait has yet shown to be finished.

The emulator moves data at once. What it keeps pending is the right to use it.
"""

from typing import NamedTuple

from gemmsmith.emulator.faults import Fault
from gemmsmith.emulator.registers import first_name

QUEUES = ("load", "store", "lds", "scalar", "async", "tensor")


class Ticket(NamedTuple):
    queue: str
    serial: int  # From 1.


class Counters:
    def __init__(self) -> None:
        self._in_flight: dict[str, list[tuple[int, int]]] = {queue: [] for queue in QUEUES}  # Results and line.
        self._awaited = dict.fromkeys(QUEUES, 0)
        self.finished = dict.fromkeys(QUEUES, 0)
        self.pending = 0  # Every register that a load has yet to fill.
        self.newest = Ticket("load", 0)

    def copy(self) -> "Counters":
        twin = Counters()
        twin._in_flight = {queue: list(operations) for queue, operations in self._in_flight.items()}
        twin._awaited, twin.finished, twin.pending = dict(self._awaited), dict(self.finished), self.pending
        return twin

    def issue(self, queue: str, line: int, results: int = 0) -> Ticket:
        self._in_flight[queue].append((results, line))
        self._awaited[queue] |= results
        self.pending |= results
        self.newest = Ticket(queue, self.finished[queue] + len(self._in_flight[queue]))
        return self.newest

    def wait(self, queue: str, left: int) -> None:
        operations = self._in_flight[queue]
        count = len(operations) - left
        if count <= 0 or (left and queue == "scalar"):  # Scalar loads finish in any order.
            return
        del operations[:count]
        self.finished[queue] += count
        awaited = 0
        for results, _ in operations:
            awaited |= results
        self._awaited[queue], self.pending = awaited, 0
        for awaited in self._awaited.values():
            self.pending |= awaited

    def is_finished(self, ticket: Ticket) -> bool:
        return ticket.serial <= self.finished[ticket.queue]

    def check(self, reads: int, writes: int, ordered_queue: str | None) -> None:
        """A load may overwrite the result of an older one from `ordered_queue`, since they land in order."""
        for queue, operations in self._in_flight.items():
            touched = reads if queue == ordered_queue else reads | writes
            for results, line in reversed(operations):
                if clash := results & touched:
                    verb = "read" if clash & reads else "overwritten"
                    detail = f"{first_name(clash)} is {verb} while the load at line {line} is still in flight"
                    raise Fault("missing wait", detail)
