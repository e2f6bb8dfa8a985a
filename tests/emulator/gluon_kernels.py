"""gfx1250 products in Gluon, Triton's low-level language, which reaches what `tl.dot` does not."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import cdna5
from triton.experimental.gluon.language.amd.cdna5 import async_copy, cluster, mbarrier, tdm


@gluon.constexpr_function
def _wmma(shape, split=()):
    return gl.amd.AMDWMMALayout(3, True, [[0, 1], [1, 0]], [], list(shape), [list(basis) for basis in split])


@gluon.constexpr_function
def _padded(operand, size):
    return gl.PaddedSharedLayout.with_identity_for([[size, 8]], [size, size], [1, 0], operand.cga_layout)


@gluon.constexpr_function
def _blocked(operand):
    return gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0], operand.cga_layout)


@gluon.jit
def _indices(rows: gl.constexpr, columns: gl.constexpr, layout: gl.constexpr):
    return gl.arange(0, rows, gl.SliceLayout(1, layout))[:, None], gl.arange(0, columns, gl.SliceLayout(0, layout))[
        None, :
    ]


@gluon.jit
def staged(a, b, c, K, T: gl.constexpr, SPLIT: gl.constexpr, COPY: gl.constexpr):
    """A cluster shares one T x T tile as `SPLIT` says, so that its work-groups load some operand tiles together."""
    D: gl.constexpr = _wmma((16, 16, 32), SPLIT)
    A: gl.constexpr = gl.DotOperandLayout(0, D, 8)
    B: gl.constexpr = gl.DotOperandLayout(1, D, 8)
    first = gl.program_id(0) * T
    from_a = tdm.make_tensor_descriptor(a + first * K, [T, K], [K, 1], [T, T], _padded(A, T))
    from_b = tdm.make_tensor_descriptor(b, [K, T], [T, 1], [T, T], _padded(B, T))
    x = gl.allocate_shared_memory(gl.float16, [T, T], from_a.layout)
    y = gl.allocate_shared_memory(gl.float16, [T, T], from_b.layout)
    if COPY == "signalled":
        full = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
        mbarrier.init(full, count=2 * gl.num_warps())
    acc = gl.zeros((T, T), gl.float32, D)
    for k in range(0, K, T):
        if COPY == "synchronised":
            cluster.arrive()
            cluster.wait()
        if COPY == "signalled":
            tdm.async_load(from_a, [0, k], x, mbarrier=full)
            tdm.async_load(from_b, [k, 0], y, mbarrier=full)
            mbarrier.wait(full, k // T & 1)
        else:
            tdm.async_load(from_a, [0, k], x)
            tdm.async_load(from_b, [k, 0], y)
            tdm.async_wait(0)
        acc = cdna5.wmma(x.load(A), y.load(B), acc)
    i, j = _indices(T, T, D)
    gl.store(c + (first + i) * T + j, acc)


@gluon.jit
def copied_by_lanes(a, b, c, K, T: gl.constexpr, SPLIT: gl.constexpr, COPY: gl.constexpr):
    """The same product, through each lane's own asynchronous copies."""
    D: gl.constexpr = _wmma((16, 16, 32), SPLIT)
    A: gl.constexpr = gl.DotOperandLayout(0, D, 8)
    B: gl.constexpr = gl.DotOperandLayout(1, D, 8)
    first = gl.program_id(0) * T
    x = gl.allocate_shared_memory(gl.float16, [T, T], _padded(A, T))
    y = gl.allocate_shared_memory(gl.float16, [T, T], _padded(B, T))
    ai, ak = _indices(T, T, _blocked(A))
    bk, bj = _indices(T, T, _blocked(B))
    if COPY == "signalled":
        full = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
        mbarrier.init(full, count=2 * 32 * gl.num_warps())
    acc = gl.zeros((T, T), gl.float32, D)
    for k in range(0, K, T):
        async_copy.global_to_shared(x, a + (first + ai) * K + k + ak)
        async_copy.global_to_shared(y, b + (k + bk) * T + bj)
        if COPY == "signalled":
            async_copy.mbarrier_arrive(full)
            mbarrier.wait(full, mbarrier.arrive(full))
        else:
            async_copy.commit_group()
            async_copy.wait_group(0)
        acc = cdna5.wmma(x.load(A), y.load(B), acc)
    i, j = _indices(T, T, D)
    gl.store(c + (first + i) * T + j, acc)


@gluon.jit
def scaled(a, b, c, a_scales, b_scales, T: gl.constexpr, ROWS: gl.constexpr, BLOCK: gl.constexpr):
    """fp4 by fp4 over 256 values of k, on the instruction with `ROWS` rows, with one scale for every `BLOCK`."""
    D: gl.constexpr = _wmma((ROWS, 16, 128))
    A: gl.constexpr = gl.DotOperandLayout(0, _wmma((ROWS, 16, 64)), 16)
    B: gl.constexpr = gl.DotOperandLayout(1, _wmma((ROWS, 16, 64)), 16)
    BLOCKS: gl.constexpr = 256 // BLOCK
    i, k = _indices(T, 128, A)
    x = gl.load(a + i * 128 + k)
    k, j = _indices(128, T, B)
    y = gl.load(b + j * 128 + k)
    i, block = _indices(T, BLOCKS, cdna5.get_wmma_scale_layout(A, [T, BLOCKS], BLOCK))
    x_scales = gl.load(a_scales + i * BLOCKS + block)
    j, block = _indices(T, BLOCKS, cdna5.get_wmma_scale_layout(B, [T, BLOCKS], BLOCK))
    y_scales = gl.load(b_scales + j * BLOCKS + block)
    acc = cdna5.wmma_scaled(x, x_scales, "e2m1", y, y_scales, "e2m1", gl.zeros((T, T), gl.float32, D))
    i, j = _indices(T, T, D)
    gl.store(c + i * T + j, acc)


@gluon.jit
def five_dimensions(source, result):
    """A tile of 2 x 4 x 2 x 4 x 16 at [1, 1, 0, 2, 8] of a 3 x 4 x 3 x 5 x 16 tensor, which it overhangs."""
    TILE: gl.constexpr = [2, 4, 2, 4, 16]
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [4, 3, 2, 1, 0])
    tile = gl.allocate_shared_memory(gl.float16, TILE, PLAIN)
    tensor = tdm.make_tensor_descriptor(source, [3, 4, 3, 5, 16], [960, 240, 80, 16, 1], TILE, PLAIN)
    tdm.async_load(tensor, [1, 1, 0, 2, 8], tile)
    tdm.async_wait(0)
    tdm.async_store(tdm.make_tensor_descriptor(result, TILE, [512, 128, 64, 16, 1], TILE, PLAIN), [0, 0, 0, 0, 0], tile)
    tdm.async_wait(0)


@gluon.jit
def gathered(source, result, rows):
    """Sixteen rows of a 40 x 32 matrix."""
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    ROWS: gl.constexpr = gl.SliceLayout(1, gl.BlockedLayout([16, 1], [1, 32], [1, 4], [1, 0]))
    tile = gl.allocate_shared_memory(gl.float16, [16, 32], PLAIN)
    matrix = tdm.make_tensor_descriptor(source, [40, 32], [32, 1], [16, 32], PLAIN)
    tdm.async_gather(matrix, gl.load(rows + gl.arange(0, 16, ROWS)), tile)
    tdm.async_wait(0)
    tdm.async_store(tdm.make_tensor_descriptor(result, [16, 32], [32, 1], [16, 32], PLAIN), [0, 0], tile)
    tdm.async_wait(0)
