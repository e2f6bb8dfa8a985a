"""What a library's CUDA launcher hands the driver is what Python's runtime would, with a driver that only records."""

import ctypes
import re
from dataclasses import replace

import pytest

from gemmsmith.cli.options import ProblemFlags
from gemmsmith.kernels import TensorMap, launches
from gemmsmith.runtime import open_device, prepare
from gemmsmith.runtime.headers.serving import ServingHeader
from gemmsmith.selection import Entry

SMS = 132
WORDS_OF_A_MAP = 5
PROGRAM = """
    #include "gemm.h"
    static void (*on_launch)(unsigned, void **);
    CUresult cuTensorMapEncodeTiled(
        CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *base, const cuuint64_t *extents,
        const cuuint64_t *strides, const cuuint32_t *box, const cuuint32_t *steps, CUtensorMapInterleave interleave,
        CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
        const int64_t words[] = {extents[0], extents[1], strides[0], box[0], box[1]};
        memcpy(map, words, sizeof words);
        return CUDA_SUCCESS;
    }
    CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
        on_launch(config->gridDimX, parameters);
        return CUDA_SUCCESS;
    }
    int run(int m, int n, int k, int resident, void (*hook)(unsigned, void **)) {
        gemm_kernels kernels = {0};
        gemm_arguments arguments = gemm_defaults();
        kernels.resident[0] = resident, on_launch = hook;
        arguments.m = m, arguments.n = n, arguments.k = k;
        arguments.a = arguments.b = arguments.d = (void *)256;
        return gemm_launch(&kernels, &arguments, NULL);
    }
"""


@pytest.mark.parametrize("tiles", [["tile_rows=208", "swap=true"], ["mapping=8"]], ids=["varying rows", "fixed rows"])
def test_sizes_and_descriptors_are_the_runtimes_for_every_m(tiles, cuda_compiler, tmp_path):
    device = open_device("sm_90a", "emulator")
    flags = ProblemFlags(m=700, n=2048, k=256, settings=["loop=copy_engine", "tile_m=256", "tile_n=128", *tiles])
    prepared = prepare(flags.problem(), device, fixed=flags.fixed())
    entry = Entry(target="sm_90a", problem=prepared.problem, solution=prepared.solution, basis="modelled")
    (tmp_path / "gemm.h").write_text(text := ServingHeader([entry], device.target, "gemm").text())
    (tmp_path / "main.c").write_text(PROGRAM)
    cuda_compiler("cc", "-Wno-unused-parameter", "-shared", "-fPIC", tmp_path / "main.c", "-o", tmp_path / "main.so")
    library = ctypes.CDLL(str(tmp_path / "main.so"))
    numbers = {name: int(place) for place, name in re.findall(r"int32_t p(\d+) = .*/\* (\S+) \*/", text)}
    places_of_maps = [int(place) for place in re.findall(r"CUtensorMap \*map_0_(\d+) =", text)]
    assert "m" in numbers
    seen = {}

    @ctypes.CFUNCTYPE(None, ctypes.c_uint, ctypes.POINTER(ctypes.c_void_p))
    def record(groups, parameters):
        seen["groups"] = groups
        seen["numbers"] = {name: ctypes.c_int32.from_address(parameters[at]).value for name, at in numbers.items()}
        seen["maps"] = {tuple((ctypes.c_int64 * WORDS_OF_A_MAP).from_address(parameters[at])) for at in places_of_maps}

    for m in (*range(1, 4200, 7), 208, 209, 416, 417, 100_000):
        problem = replace(prepared.problem, m=m)
        strides = {name: problem.dense_strides(name) for name in problem.type.tensors}
        (step,) = launches(problem, prepared.geometry, strides, SMS).steps
        maps = [each for each in step.arguments.values() if isinstance(each, TensorMap)]
        seen.clear()
        assert library.run(m, problem.n, problem.k, SMS, record) == 0
        assert seen == {
            "groups": step.groups,
            "numbers": {name: step.arguments[name] for name in numbers},
            "maps": {(*each.extents, *each.strides, *each.box) for each in maps},
        }, m
