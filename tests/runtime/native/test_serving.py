import ctypes
import json
import random
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from gemmsmith.cli import main
from gemmsmith.cli.options import ProblemFlags
from gemmsmith.kernels import launches
from gemmsmith.kernels.description import WORKSPACE_ALIGN
from gemmsmith.runtime import open_device, prepare
from gemmsmith.runtime.emulated import aligned_bytes
from gemmsmith.runtime.headers.serving import ServingHeader, product_of
from gemmsmith.runtime.host import check, sample_call
from gemmsmith.selection import Entry, update_library
from gemmsmith.selection.library.ranges import ranges

EXAMPLES = Path(__file__).parents[3] / "examples"
INVALID_VALUE, NOT_SUPPORTED = 1, 801  # For both vendors.
WEIGHT = ProblemFlags(m=1, n=136, k=328, dtype="f16", out_dtype="f32")
SPLITS = {
    1: ["split_k=3", "split_algorithm=MultipleBufferSingleKernel"],
    48: ["split_k=2"],
    600: ["stream_k=3"],
    4096: [],
}
SMALL = ProblemFlags(m=72, n=40, k=136)
PRODUCTS = {
    "plain": SMALL,
    "unaligned": replace(SMALL, n=41, k=133, settings=["pack_a=true"]),
    "epilogue": replace(SMALL, batch=2, alpha="2", beta="-1", bias=True, amax=True, settings=["stream_k=2"]),
    "groups": replace(SMALL, batch=3, batching="rows"),
    "required": replace(SMALL, dtype="f16", layout="crc", settings=["AssertSummationElementMultiple=8"]),
}
_C_TYPES = {"void *": ctypes.c_void_p, "int ": ctypes.c_int, "double ": ctypes.c_double, "int32_t ": ctypes.c_int32}


def entries_for(all_flags, device):
    found = (prepare(flags.problem(), device, fixed=flags.fixed()) for flags in all_flags)
    return [
        Entry(target=device.target.name, problem=each.problem, solution=each.solution, basis="modelled")
        for each in found
    ]


def split_entries(device, weight=WEIGHT):
    return entries_for(
        (replace(weight, m=m, settings=[*(weight.settings or ()), *settings]) for m, settings in SPLITS.items()), device
    )


class Launcher:
    """A compiled header, called from Python."""

    def __init__(self, entries, device, folder, link):
        self.device, header = device, ServingHeader(entries, device.target, "gemm")
        assert not header.left_out
        self.products = {product: number for number, product in enumerate(header.constants(), start=1)}
        (folder / "gemm.h").write_text(text := header.text())
        (folder / "main.c").write_text("""
            #include "gemm.h"
            static gemm_kernels kernels;
            int load(void) { return gemm_load(&kernels); }
            void defaults(gemm_arguments *given) { *given = gemm_defaults(); }
            int query(gemm_arguments *given) { return gemm_workspace_bytes(&kernels, given, &given->workspace_bytes); }
            int launch(gemm_arguments *given) { return gemm_launch(&kernels, given, NULL); }
        """)
        link("-shared", "-fPIC", "-std=c99", "-Wextra", folder / "main.c", "-o", folder / "main.so")
        self.library = ctypes.CDLL(str(folder / "main.so"))
        declared = re.findall(r"(void \*|\w+ )([\w, ]+);", re.search(r"struct \{(.*?)\}", text, re.DOTALL)[1])
        fields = [(name, _C_TYPES.get(kind, ctypes.c_int64)) for kind, names in declared for name in names.split(", ")]
        self.type, self.fields = type("Arguments", (ctypes.Structure,), {"_fields_": fields}), dict(fields)
        with device.current():
            assert self.library.load() == 0

    def call(self, function, problem, **given):
        self.library.defaults(ctypes.byref(arguments := self.type()))
        for name, value in {"product": self.products[product_of(problem.type)], **problem.sizes, **given}.items():
            assert name in self.fields
            setattr(arguments, name, value)
        with self.device.current():
            return getattr(self.library, function)(ctypes.byref(arguments)), arguments.workspace_bytes

    def mistakes(self, flags):
        """The runtime's own check, with a workspace that is full of rubbish and no longer than was asked for."""
        problem = flags.problem()
        given = {name: value.real for name, value in flags.scalars().items() if name in problem.type.epilogue.scalars}

        def run(addresses, scalars, stream):
            status, needed = self.call("query", problem, **addresses, **given)
            assert status == 0
            with self.device.holding({"workspace": aligned_bytes(needed, 0xFF)}, []) as held:
                assert self.call("launch", problem, **addresses, **given, **held, workspace_bytes=needed)[0] == 0
                self.device.synchronize()

        prepared = prepare(problem, self.device)
        return check(replace(prepared, run=run), sample_call(problem, **flags.scalars()))


def try_every_product(device, folder, link):
    launcher = Launcher(entries_for(PRODUCTS.values(), device), device, folder, link)
    assert len(launcher.products) == len(PRODUCTS) - 1  # The alignment selects, and names no product.
    for name, flags in PRODUCTS.items():
        for m, n, k in ((8, 8, 8), (136, 264, 72), *[(1, 3, 5), (33, 7, 0)] * (name == "unaligned")):
            assert launcher.mistakes(replace(flags, m=m, n=n, k=k)) == [], (name, m, n, k)
    assert launcher.mistakes(replace(PRODUCTS["epilogue"], batch=5, alpha="0")) == []
    try_padded_rows(launcher)
    return launcher


def try_padded_rows(launcher):
    """Three corners of wider arrays, which share one B."""
    problem, chance = replace(PRODUCTS["epilogue"], batch=3).problem(), np.random.default_rng(0)
    shapes = {"a": (3, 80, 160), "b": (40, 144), "c": (3, 72, 40), "d": (3, 75, 48), "bias": (3, 40), "amax": (1,)}
    arrays = {
        name: chance.integers(-1, 2, shape).astype(problem.type.tensors[name].dtype.numpy)
        for name, shape in shapes.items()
    }
    a, b, c, expected, bias, _ = (array.astype(np.float64) for array in arrays.values())
    expected[:, :72, :40] = a[:, :72, :136] @ b[:, :136].T - c + bias[:, None]
    given = {"a_stride": 160, "a_batch_stride": 80 * 160, "b_stride": 144, "b_batch_stride": 0, "beta": -1}
    given |= {"d_stride": 48, "d_batch_stride": 75 * 48}
    needed = launcher.call("query", problem, **given)[1]
    with launcher.device.holding({**arrays, "workspace": aligned_bytes(needed, 0xFF)}, ["d"]) as addresses:
        assert launcher.call("launch", problem, **addresses, **given, workspace_bytes=needed)[0] == 0
        launcher.device.synchronize()
    np.testing.assert_array_equal(arrays["d"].astype(np.float64), expected)


@pytest.fixture
def hip_link(stand_in, hip_compiler):
    return lambda *arguments: hip_compiler("cc", *arguments, stand_in.path)


def test_one_launcher_serves_several_products_and_refuses_the_rest(stand_in, hip_link, tmp_path):
    launcher = try_every_product(open_device(None, "hip"), tmp_path, hip_link)
    plain, required, epilogue = (PRODUCTS[name].problem() for name in ("plain", "required", "epilogue"))
    before, somewhere = stand_in.launches, dict.fromkeys("abd", 4096)
    fused = {**somewhere, "c": 4096, "bias": 4096, "amax": 4096}
    needed = launcher.call("query", epilogue)[1]
    assert needed > 0
    for expected, problem, given in [
        (NOT_SUPPORTED, required, {**somewhere, "k": 132, "a_stride": 72, "b_stride": 136}),
        (NOT_SUPPORTED, required, {**somewhere, "a": 4098}),
        (NOT_SUPPORTED, plain, {**somewhere, "batch": 2}),
        (NOT_SUPPORTED, plain, {**somewhere, "d_stride": 32}),
        (NOT_SUPPORTED, plain, {**somewhere, "a_stride": 2**30}),
        (NOT_SUPPORTED, epilogue, {**fused, "m": 2**30, "n": 2**30, "batch": 2**30}),
        (NOT_SUPPORTED, epilogue, {**fused, "d_batch_stride": 0}),
        (INVALID_VALUE, plain, {**somewhere, "d": 0}),
        (INVALID_VALUE, plain, {**somewhere, "m": -1}),
        (INVALID_VALUE, plain, {**somewhere, "product": 0}),
        (INVALID_VALUE, plain, {**somewhere, "alpha": 2}),
        (INVALID_VALUE, plain, {**somewhere, "bias": 4096}),
        (INVALID_VALUE, epilogue, {**fused, "workspace": 4096, "workspace_bytes": needed - 1}),
        (INVALID_VALUE, epilogue, {**fused, "workspace": WORKSPACE_ALIGN + 16, "workspace_bytes": needed}),
        (0, plain, {"m": 0}),
    ]:
        assert launcher.call("launch", problem, **given)[0] == expected, given
    assert stand_in.launches == before


def test_the_workspace_is_what_the_runtime_asks_for_the_chosen_solution(stand_in, hip_link, tmp_path):
    device, chance = open_device(None, "hip"), random.Random(0)
    entries = split_entries(device)
    launcher, table = Launcher(entries, device, tmp_path, hip_link), ranges(entries, device.target)
    for m in (*SPLITS, *(chance.randint(1, 2 ** chance.randint(1, 16)) for _ in range(200))):
        entry = next(each.entry for each in table if each.least_m <= m <= each.most_m)
        assert m not in SPLITS or entry.problem.m == m
        problem = replace(entry.problem, m=m)
        g = prepare(entry.problem, device, fixed=vars(entry.solution)).geometry
        plan = launches(problem, g, {name: problem.dense_strides(name) for name in problem.type.tensors}, 5)
        counters = plan.counter_bytes + -plan.counter_bytes % WORKSPACE_ALIGN
        assert launcher.call("query", problem) == (0, counters + plan.workspace_bytes)


def test_products_that_compute_different_things_can_be_told_apart():
    device, tiny = open_device("gfx942", "emulator"), ProblemFlags(m=16, n=16, k=64, settings=["tile_k=32"])
    products = (
        tiny,
        replace(tiny, activation="relu"),
        replace(tiny, dtype_b="i4_1x32"),
        replace(tiny, batch_invariant=True),
    )
    header = ServingHeader(entries_for(products, device), device.target, "gemm")
    assert list(header.constants().values()) == [
        "gemm_BF16_BF16_BF16_RCR_1",
        "gemm_BF16_BF16_BF16_RCR_RELU",
        "gemm_BF16_I4_1X32_BF16_RCR_B_SCALES",
        "gemm_BF16_BF16_BF16_RCR_2",
    ]
    assert "batch_invariant: True */\n#define gemm_BF16_BF16_BF16_RCR_2 " in header.text()


def build_for_the_example(folder, device, capsys, weight=WEIGHT):
    update_library(folder / "serving.json", split_entries(device, weight))
    assert main(["build", str(folder / "serving.json"), "-o", str(folder), "--header", "-j", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["products"] == ["gemm_F16_F16_F32_RCR"]


def run_the_example_in_the_stand_in(step, link, folder, capsys):
    """The weight is small and the tiles tall, so that the emulator is quick."""
    weight = replace(WEIGHT, n=16, k=48, settings=["tile_m=256", "tile_n=16", "tile_k=16"])
    build_for_the_example(folder, open_device(None, "hip"), capsys, weight)
    sizes = f"-DN={weight.n}", f"-DK={weight.k}"
    link("-O2", "-shared", "-fPIC", *sizes, "-I", folder, EXAMPLES / "serving.c", "-o", folder / "serving.so")
    return ctypes.CDLL(str(folder / "serving.so")).main(2, (ctypes.c_char_p * 2)(b"serving", b"%d" % step))


def test_the_example_runs_in_the_stand_in(stand_in, hip_link, tmp_path, capsys):
    """benchmarks/c_launcher.py takes every M."""
    assert run_the_example_in_the_stand_in(300, hip_link, tmp_path, capsys) == 0
    assert stand_in.launches >= 14


def test_the_cuda_launcher_compiles_as_c_and_as_cpp(cuda_compiler, tmp_path):
    device = open_device("sm_90a", "emulator")
    clustered = replace(WEIGHT, m=520, batch=2, settings=["loop=copy_engine", "cluster_m=2", "stream_k=3"])
    (tmp_path / "gemm.h").write_text(ServingHeader(entries_for([clustered], device), device.target, "gemm").text())
    cuda_compiler("cc", "-std=c99", "-pedantic", "-fsyntax-only", "-I", tmp_path, EXAMPLES / "serving.c")
    cuda_compiler("c++", "-std=c++11", "-fsyntax-only", "-x", "c++", "-I", tmp_path, EXAMPLES / "serving.c")


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["--name", "x"], "add --header"), (["--header", "--name", "*/"], "cannot name C"), (["--header"], "one target")],
)
def test_a_launcher_that_cannot_be_written_is_refused_before_any_work(options, cause, tmp_path, capsys):
    devices = (open_device(target, "emulator") for target in ("gfx942", "gfx90a"))
    update_library(tmp_path / "both.json", [entry for device in devices for entry in entries_for([SMALL], device)])
    assert main(["build", str(tmp_path / "both.json"), "-o", str(tmp_path / "kernels"), *options]) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "kernels").exists()


@pytest.mark.gpu
def test_one_launcher_serves_several_products_on_the_gpu(cuda_compiler, cuda_driver, tmp_path):
    try_every_product(open_device(None, "cuda"), tmp_path, lambda *given: cuda_compiler("cc", *given, cuda_driver))


@pytest.mark.gpu
def test_the_launcher_serves_tiles_of_varying_height_on_the_gpu(cuda_compiler, cuda_driver, tmp_path):
    tiles = ["loop=copy_engine", "tile_m=256", "tile_n=128", "tile_rows=208", "swap=true"]
    device, flags = open_device(None, "cuda"), ProblemFlags(m=700, n=512, k=256, settings=tiles)
    if device.target.name != "sm_90a":
        pytest.skip("needs Hopper")
    entries = entries_for([flags], device)
    launcher = Launcher(entries, device, tmp_path, lambda *given: cuda_compiler("cc", *given, cuda_driver))
    for m in (2, 207, 209, 700, 1301):
        assert launcher.mistakes(replace(flags, m=m, settings=None)) == [], m


@pytest.mark.gpu
@pytest.mark.parametrize("is_tuned", [False, True])
def test_the_example_is_right_for_every_m_on_the_gpu(is_tuned, cuda_compiler, cuda_driver, tmp_path, capsys):
    if is_tuned:
        assert main(["tune", str(EXAMPLES / "serving.csv"), "-o", str(tmp_path / "tuned.json"), "--budget", "60"]) == 0
        assert main(["build", str(tmp_path / "tuned.json"), "-o", str(tmp_path), "--header"]) == 0
    else:
        build_for_the_example(tmp_path, open_device(None, "cuda"), capsys)
    cuda_compiler("cc", "-O2", "-I", tmp_path, EXAMPLES / "serving.c", cuda_driver, "-o", tmp_path / "serving")
    assert subprocess.check_output([tmp_path / "serving"], text=True) == "0 of 4096 sizes wrong\n"
