"""Index lists, pads and convolutions mean what their definitions say, as written out with NumPy."""

from itertools import product

import numpy as np
import pytest
from formats.tensile.tensile_files import config, first_job, logic

from gemmsmith.errors import InvalidInput
from gemmsmith.formats.tensile import read_file
from gemmsmith.runtime import open_device
from gemmsmith.runtime.prepared import prepare_solution
from gemmsmith.selection import read_library
from gemmsmith.tuning.build.checks import check_job
from gemmsmith.tuning.build.convert import export_library, import_logic
from gemmsmith.tuning.build.data import sample_as_stated
from gemmsmith.tuning.build.sizes import reduced

PLAIN_TILE = {"ThreadTile": [[2, 1]], "WorkGroup": [[8, 8, 1]], "DepthU": [4]}
TWO_SUMS = {"OperationType": "TensorContraction", "IndexAssignmentsA": [2, 0, 3], "IndexAssignmentsB": [2, 1, 3]}


def computed(folder, problem_type, size, a, b, fork=PLAIN_TILE):
    """D, flat, from the file's first kernel on these arrays."""
    job = first_job(config(folder, {**problem_type, "UseBeta": False}, fork, [size]))
    call = sample_as_stated(job.problem_type, job.sizes[0], {}, 0, {"alpha": 1})
    call.arrays.update(
        a=a.astype(job.problem_type.a.dtype.numpy).ravel(), b=b.astype(job.problem_type.b.dtype.numpy).ravel()
    )
    call.run(prepare_solution(call.problem, open_device("gfx942", "emulator"), job.solution, call.strides))
    return call.arrays["d"]


def integers(*shape):
    return np.random.default_rng(sum(shape)).integers(-3, 4, shape)


def test_index_lists_run_fastest_first(tmp_path):
    kind = {**TWO_SUMS, "NumIndicesC": 3, "IndexAssignmentsA": [3, 2, 1, 4], "IndexAssignmentsB": [0, 4, 1, 3]}
    a, b = integers(3, 2, 5, 4), integers(4, 2, 3, 19)
    d = computed(tmp_path, {**kind, "MirrorDimsB": [4]}, {"Exact": [19, 2, 5, 4, 3]}, a, b)
    np.testing.assert_array_equal(d, np.einsum("mjkl,ljmi->kji", a, b[:, :, ::-1]).ravel())
    solution = first_job(tmp_path / "config.yaml").solution
    assert (solution.tile_m, solution.tile_n) == (8, 16)  # Dimension 0 goes with index 0, which is B's.


def test_zero_pads_and_overlapping_strides(tmp_path):
    kind = {**TWO_SUMS, "IndexAssignmentsA": [0, 2], "IndexAssignmentsB": [2, 1], "ZeroPadA": [[0, 2, -1, 1]]}
    size = {"Exact": {"sizes": [10, 2, 4], "stridesA": [1, 1], "padStartA": [2]}}
    d = computed(tmp_path, kind, size, a := integers(10), b := integers(2, 4))
    np.testing.assert_array_equal(d, np.ravel([np.correlate(np.pad(a, (2, 1)), row) for row in b]))


def test_4xi8_sums_over_each_pack(tmp_path):
    kind, a, b = {"DataType": "4xi8", "DestDataType": "I", "TransposeB": False}, integers(6, 9, 4), integers(3, 6, 4)
    d = computed(tmp_path, kind, {"Exact": [7, 3, 6, 7, 7, 9, 6]}, a, b)
    np.testing.assert_array_equal(d, np.einsum("kip,jkp->ji", a[:, :7], b).ravel())
    assert first_job(tmp_path / "config.yaml").solution.tile_k == 16


def test_a_folded_batch_shares_b(tmp_path):
    kind, fork = {"Batched": True, "SetConstStrideB": [[2, 0]]}, {**PLAIN_TILE, "PackBatchDims": [1]}
    d = computed(tmp_path, kind, {"Exact": [5, 6, 3, 7]}, a := integers(3, 7, 5), b := integers(7, 6), fork)
    np.testing.assert_array_equal(d, np.einsum("kli,lj->kji", a, b).ravel())
    assert (
        first_job(tmp_path / "config.yaml").sizes[0].problem(first_job(tmp_path / "config.yaml").problem_type).m == 15
    )


@pytest.mark.parametrize(
    ("direction", "stride", "groups", "last"),
    [("Forward", 2, 1, False), ("Forward", 1, 2, True), ("BackwardData", 1, 2, False), ("BackwardWeights", 2, 1, True)],
)
def test_convolutions_match_the_definition(tmp_path, direction, stride, groups, last):
    x, w = integers(2, groups, 2, 7, 6), integers(groups, 3, 2, 3, 2)  # Channels are split into their groups.
    rows, columns = (7 + 2 - 5) // stride + 1, (6 + 1 - 2) // stride + 1
    dy, y, dx, dw = integers(2, groups, 3, rows, columns), np.zeros((2, groups, 3, rows, columns)), 0 * x, 0 * w
    for p, q, r, s in product(range(rows), range(columns), range(3), range(2)):
        if 0 <= (h := stride * p + 2 * r - 1) < 7 and (v := stride * q + s) < 6:
            y[..., p, q] += np.einsum("ngc,gkc->ngk", x[..., h, v], w[..., r, s])
            dx[..., h, v] += np.einsum("ngk,gkc->ngc", dy[..., p, q], w[..., r, s])
            dw[..., r, s] += np.einsum("ngk,ngc->gkc", dy[..., p, q], x[..., h, v])
    x, y, dx, dy = (each.transpose(0, 3, 4, 1, 2) if last else each for each in (x, y, dx, dy))
    a, b, d = {"Forward": (x, w, y), "BackwardData": (dy, w, dx), "BackwardWeights": (x, dy, dw)}[direction]
    images = "NHWC" if last else "NCHW"
    settings = {"TensorAFormat": images, "Filter": "3xN", "Stride": f"{stride}x{stride}", "Dilation": "2x1"}
    settings |= {"PadStart": "1x0", "PadEnd": "Nx1", "GroupCount": groups}
    settings |= {"TensorBFormat": images} if direction == "BackwardWeights" else {}
    kind = {"OperationType": f"Convolution{direction}", "ConvolutionConfig": [{key: settings[key]} for key in settings]}
    size = {"Conv": {"n": 2, "c": 2 * groups, "k": 3 * groups, "h": 7, "w": 6, "x": 2}}
    np.testing.assert_array_equal(computed(tmp_path, kind, size, a, b), d.ravel())


def test_large_contractions_are_checked_at_reduced_sizes(tmp_path):
    job = first_job(config(tmp_path, TWO_SUMS, PLAIN_TILE, [{"Exact": [1027, 999, 501, 77]}]))
    verdict = check_job(job, open_device("gfx942", "emulator"), 0)
    assert (verdict.runs, verdict.is_reduced, verdict.mistakes) == (1, True, [])


def test_a_reduced_convolution_is_not_all_padding(tmp_path):
    settings = {"Filter": "7x7", "PadStart": "3x3", "PadEnd": "3x3"}
    kind = {"OperationType": "ConvolutionForward", "ConvolutionConfig": settings}
    job = first_job(config(tmp_path, kind, PLAIN_TILE, [{"Conv": dict.fromkeys("nckhw", 224)}]))
    smaller = reduced(job.sizes[0], job.problem_type, job.solution).problem(job.problem_type)
    assert [bound.length for bound in smaller.extents.bounds] == [32, 2]  # Two tiles wide, and two rows high.


def test_a_contractions_table_imports_and_exports(tmp_path):
    path = logic(tmp_path, [[[8, 9, 4, 5], [0, 1.0]]], **TWO_SUMS, NumIndicesC=2)
    import_logic([path], tmp_path / "first.json")
    import_logic(export_library(tmp_path / "first.json", tmp_path / "logic").files, tmp_path / "second.json")
    (entry,), (again,) = read_library(tmp_path / "first.json"), read_library(tmp_path / "second.json")
    assert (entry.problem.k, entry.problem.type.contraction.k) == (20, "kl")
    assert again == entry


@pytest.mark.parametrize(
    ("kind", "size", "words"),
    [
        ({**TWO_SUMS, "MirrorDimsA": [0]}, {}, "takes summation indices"),
        ({**TWO_SUMS, "ZeroPadA": [[1, 2, 0, 0]]}, {}, "free index of A"),
        ({**TWO_SUMS, "ZeroPadA": [[0, 2, -1, 0]]}, {"Exact": [4, 4, 4, 4]}, "padStartA"),
        (TWO_SUMS, {"Exact": [4, 4, 2**16, 2**16]}, "use smaller ones"),
        ({"OperationType": "ConvolutionForward"}, {"Conv": {"n": 1, "c": 1, "k": 1, "h": 4}}, "needs w"),
        ({"OperationType": "ConvolutionForward"}, {"Conv": dict.fromkeys("nckhwx", 3)}, "fixes it at 1"),
    ],
)
def test_mistakes_name_the_line(tmp_path, kind, size, words):
    with pytest.raises(InvalidInput, match=rf"line \d+: .*{words}"):
        read_file(config(tmp_path, kind, PLAIN_TILE, [size]))
