"""Work that runs behind the wave that started it.

A copy out of shared memory or a batch of multiplies returns a token, and `wait` blocks until that work
is done; a pass turns tokens into the counts that hardware waits on. A tile copied into shared memory
reports to a `Signal` instead, because other waves wait for it:

    full.arrive(expect_bytes=size)                 # The producer.
    copy_tile(descriptor, (k, m), stages, 0, full)
    full.wait(phase)                               # A consumer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gemmsmith.ir.builder import current
from gemmsmith.ir.core import TOKEN, Operand, SharedBuffer, Value, Var
from gemmsmith.ir.fold import as_value, constant, variable
from gemmsmith.ir.memory import Cache, Pointer, shared_address
from gemmsmith.targets import MatrixInstruction

Queue = Literal["multiply", "store", "copy"]
Eviction = Literal["normal", "first", "last"]
SWIZZLE_BYTES = 128


def commit(queue: Queue) -> Value:
    """Return the token of everything started on `queue` since its last commit."""
    token = current().fresh(TOKEN, uniform=True)
    current().emit("commit", (), (token,), queue=queue)
    return token


def token_variable() -> Var:
    """Return a variable whose first token stands for no work."""
    return variable(constant(0, TOKEN))


def wait(token: Value) -> None:
    """A store counts as done once it has read its source."""
    current().emit("wait", (token,))


@dataclass(frozen=True)
class Signal:
    """A counter in shared memory. A phase ends when all arrivals, and all expected bytes, have come."""

    buffer: SharedBuffer
    index: Operand = 0

    BYTES = 8

    @property
    def address(self) -> tuple[Value, int]:
        return shared_address(self.buffer, as_value(self.index) * self.BYTES)

    def _emit(self, name: str, *args: Operand, **attrs: object) -> None:
        base, offset = self.address
        current().emit(name, (base, *map(as_value, args)), (), False, buffer=self.buffer, offset=offset, **attrs)

    def initialise(self, arrivals: int) -> None:
        self._emit("signal_init", arrivals=arrivals)

    def arrive(self, *, expect_bytes: Operand = 0, mask: Value | bool = True, rank: Value | None = None) -> None:
        """Each lane in `mask` arrives once, here or at the work-group of the cluster that `rank` names."""
        self._emit("signal_arrive", mask, expect_bytes, *(() if rank is None else (rank,)))

    def arrive_after_copies(self) -> None:
        """Each lane arrives once its `copy_to_shared`s so far have landed. It does not wait for that."""
        self._emit("signal_after_copies")

    def wait(self, phase: Operand, *, across_cluster: bool = False) -> None:
        """Block until the latest phase with this parity has ended."""
        self._emit("signal_wait", phase, across_cluster=across_cluster)


def fence_before_copies() -> None:
    """This thread's loads from shared memory end before any later copy overwrites it. A signal does not see to that."""
    current().emit("fence_before_copies")


def cluster_barrier() -> None:
    """All waves of the cluster meet, and see its signals as initialised."""
    current().emit("cluster_barrier")


def send(buffer: SharedBuffer, offset: Value, value: Value, rank: Operand, signal: Signal) -> None:
    """Store to the shared memory of the cluster's work-group `rank`, and count the bytes on its signal."""
    base, immediate = shared_address(buffer, offset)
    signal_base, signal_offset = signal.address
    args = (base, value, as_value(rank), signal_base)
    current().emit("send", args, buffer=buffer, offset=immediate, signal_offset=signal_offset)


def copy_tile(
    descriptor: Value,
    position: Sequence[Operand],
    buffer: SharedBuffer,
    offset: Operand,
    signal: Signal,
    *,
    receivers: Value | None = None,
    eviction: Eviction = "normal",
) -> None:
    """Each active lane starts a copy of one box. `receivers` has a bit for each work-group that gets it."""
    base, immediate = shared_address(buffer, offset)
    signal_base, signal_offset = signal.address
    multicast = () if receivers is None else (receivers,)
    current().emit(
        "copy_tile",
        (descriptor, base, signal_base, *map(as_value, position), *multicast),
        buffer=buffer,
        offset=immediate,
        signal_offset=signal_offset,
        rank=len(position),
        eviction=eviction,
    )


def copy_line(address: Value, buffer: SharedBuffer, offset: Operand, size: int, signal: Signal) -> None:
    """The wave starts one copy of `size` bytes, aligned to 16, and has the signal's present phase expect them."""
    base, immediate = shared_address(buffer, offset)
    signal_base, signal_offset = signal.address
    args = (address, base, signal_base)
    current().emit("copy_line", args, buffer=buffer, offset=immediate, signal_offset=signal_offset, size=size)


def prefetch_tile(descriptor: Value, position: Sequence[Operand] = ()) -> None:
    """Hint that a box, or with no position the descriptor itself, should be brought into cache."""
    current().emit("prefetch_tile", (descriptor, *map(as_value, position)))


def store_tile(
    descriptor: Value, position: Sequence[Operand], buffer: SharedBuffer, offset: Operand, eviction: Eviction = "normal"
) -> None:
    """The wave copies one box, which its lanes have just written, to global memory. `commit("store")` follows."""
    base, immediate = shared_address(buffer, offset)
    args = (descriptor, base, *map(as_value, position))
    current().emit("store_tile", args, buffer=buffer, offset=immediate, eviction=eviction)


def copy_to_shared(pointer: Pointer, buffer: SharedBuffer, offset: Operand, size: int, *, cache: Cache = "") -> None:
    """Each lane starts copying `size` bytes, or zeros if it is masked off. `commit("copy")` gives the token.

    On a target whose copies land in lane order, `offset` is uniform, and lane i lands `i * size` past it.
    Only such copies take a `cache` policy.
    """
    base, immediate = shared_address(buffer, offset)
    current().emit(
        "copy_to_shared",
        (*pointer.operands(), base),
        buffer=buffer,
        size=size,
        offset=pointer.immediate,
        shared_offset=immediate,
        cache=cache,
        lane_step=size * current().target.direct_to_shared_in_lane_order,
    )


@dataclass(frozen=True)
class SharedMatrix:
    """An operand in shared memory as the copy engine leaves it: in swizzled lines.

    A line runs along K, or else along the tile, and then its continuation lies `box_bytes` on. Rows from
    `filled_rows` on were not copied, so their products mean nothing.
    """

    buffer: SharedBuffer
    offset: Value
    k_major: bool
    box_bytes: int
    line_bytes: int
    filled_rows: Operand


class SharedProduct(NamedTuple):
    """acc += a @ b. If `a` is sparse, set `index_set` of the lanes holds its positions in `indices`.

    An `a` in registers has the instruction's layout, and must not change until the product has been waited for.
    """

    acc: Var
    a: SharedMatrix | Value
    b: SharedMatrix
    indices: Value | None = None
    index_set: int = 0


def _factor(factor: SharedMatrix | Value) -> tuple[Value, tuple[int, bool, int, int] | None, Value]:
    """Return its address or its registers; how it lies in shared memory, if it does; and its filled rows."""
    if isinstance(factor, Value):
        return factor, None, constant(0)
    base, offset = shared_address(factor.buffer, factor.offset)
    return base, (offset, factor.k_major, factor.box_bytes, factor.line_bytes), as_value(factor.filled_rows)


def multiply_async(instruction: MatrixInstruction, products: Sequence[SharedProduct], overwrite: bool = False) -> Value:
    """Start each product, in order. With `overwrite`, each acc starts from zero. An acc may have words to spare."""
    current().emit("begin_multiplies")
    started: set[Value] = set()
    for acc, a, b, indices, index_set in products:
        sources, places, filled = zip(*map(_factor, (a, b)), strict=True)
        current().emit(
            "multiply_async",
            (acc, *sources, *filled, *(() if indices is None else (indices,))),
            (acc,),
            instruction=instruction,
            operands=places,
            overwrite=overwrite and acc not in started,
            index_set=index_set,
        )
        started.add(acc)
    return commit("multiply")


def await_earlier_kernels() -> None:
    """Under dependent launch, nothing may touch global memory before this. The next kernel may now start."""
    current().emit("await_earlier_kernels")
