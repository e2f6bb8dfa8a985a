import pytest

from gemmsmith.errors import InvalidInput
from gemmsmith.problem import Activation, Epilogue, Tensor, dense_problem
from gemmsmith.problem.dtypes import BF16, E4M3, F16, F32, TF32

SIZES = "-m 96 -n 40 -k 64"
RELU = (Activation("relu"),)


def linear(dtype=BF16, **options):
    return dense_problem(40, 96, 64, dtype, **options)


def profile(more, types="f32_r"):
    typed = ", ".join(f"{name}_type: {types}" for name in "abcd")
    return f"- {{ function: matmul, M: 96, N: 40, K: 64, transA: T, transB: N, {typed}, {more} }}"


def trace(compute, *, types=("16BF",) * 4, a="rows=64 cols=96 ld=64", each="", d="", scalars="beta=0"):
    shapes = (a, "rows=64 cols=40 ld=64", *(d or "rows=96 cols=40 ld=96",) * 2)
    matrices = (
        f"{name}=0X7F00 {name}desc=[type=R_{dtype} {shape}{each}]"
        for name, dtype, shape in zip("ABCD", types, shapes, strict=True)
    )
    return (
        f"[2025-01-01 12:00:00][cublasLt][7][Trace][cublasLtMatmul] {' '.join(matrices)} "
        f"computeDesc=[computeType=COMPUTE_{compute}] algo=[algoId=6 tile=MATMUL_TILE_64x64] workSpace=0X0 "
        f"workSpaceSizeInBytes=0 {scalars} outOfPlace=0 stream=0X0"
    )


@pytest.mark.parametrize(
    "text",
    [
        f"hipblaslt-bench {SIZES} \\\n  --transA T --precision bf16_r",
        f"X=1 \\\r\n./hipblaslt-bench \\\r\n {SIZES} \\ \r\n --transA T \\\r\n -r bf16_r\r\n",
        f"hipblaslt-bench.exe {SIZES} ^\n--transA T `\n-r bf16_r",
        f"hipblaslt-bench {SIZES}\n  --transA T --precision bf16_r\n",
        f'"/opt/my rocm/hipblaslt-bench" {SIZES} --transA \'T\' --precision="bf16_r" --device $GPU',
        f"cd x && hipblaslt-bench {SIZES} > out.txt --transA T -r bf16_r 2>&1 | grep -m 1 -n x; head -n 5 y",
        f"hipblaslt-bench\\\n {SIZES} \\\n# --bias_vector \\\n# --use_e \\\n--transA T -r bf16_r",
        f"/ # hipblaslt-bench {SIZES} \\\n> --transA T \\\n> -r bf16_r \\\n> out.txt",
        f'X="0" hipblaslt-bench {SIZES} --transA T -r bf16_r \\\n# --bias_vector\npython x.py --precision bf16',
        f"bash -c 'hipblaslt-bench {SIZES} --transA T -r bf16_r' -m 1",
        f"out=$(hipblaslt-bench {SIZES} --transA T -r bf16_r --flush)  # it's -m 5 \\\necho",
    ],
)
def test_commands_are_shell_text(read, text):
    assert read(text).calls == {linear(): 1}


def test_each_command_on_a_line_counts(read):
    found = read(f"hipblaslt-bench {SIZES} --transA T; rocblas-bench -f gemm -r s {SIZES} --transposeA T &")
    assert found.calls == {linear(F16): 1, linear(F32): 1}


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (profile("compute_type: c_f32_fast_bf16_r"), linear(F32, multiply_a=BF16, multiply_b=BF16)),
        (profile("compute_type: c_f32_fast_f16_r"), linear(F32, multiply_a=F16, multiply_b=F16)),
        (profile("compute_type: c_xf32_r, something_new: false"), linear(TF32)),
        (f"hipblaslt-bench {SIZES} --transA T -r s --compute_type x", linear(TF32)),
        (profile("batch_count: 3, batch_mode: 1"), linear(F32, batch=3, batching="pointers")),
        (profile("batch_count: 3, batch_mode: 0"), linear(F32, batch=3)),
        (profile("device_scalar_alpha: true"), linear(F32, epilogue=Epilogue(alpha=True))),
        (profile("activation: RELU"), linear(F32, epilogue=Epilogue(bias=Tensor(F32, "n"), activations=RELU))),
        (
            f"rocblas-bench -f gemm_ex {SIZES} --transposeA T -r f16_r --compute_type f16_r",
            linear(F16, accumulate=F16),
        ),
        (trace("32F scaleType=R_32F transa=OP_T smCountTarget=132"), linear()),
        (trace("32F", a="rows=96 cols=64 ld=96"), linear(layout="rrr")),
        (trace("32F", a="rows=96 cols=64 ld=64 order=ORDER_ROW"), linear()),
        (trace("32F transa=OP_T", d="rows=96 cols=40 ld=40 order=ORDER_ROW"), dense_problem(96, 40, 64, BF16)),
        (trace("32F_FAST_TF32 transa=OP_T", types=("32F",) * 4), linear(TF32)),
        (trace("32F_FAST_16F transa=OP_T"), linear()),
        (trace("32F transa=OP_T", each=" batchCount=3 stridedBatchOffset=8192"), linear(batch=3)),
        (trace("32F transa=OP_T", each=" batchCount=3 batchMode=POINTER_ARRAY"), linear(batch=3, batching="pointers")),
        (
            trace("32F transa=OP_T epilogue=EPILOGUE_RELU_BIAS biasPointer=0x7f biasDataType=R_32F", scalars="beta=1"),
            linear(epilogue=Epilogue(c=Tensor(BF16, "mn"), bias=Tensor(F32, "n"), activations=RELU)),
        ),
        (
            trace(
                "32F transa=OP_T aScalePointer=0x70 bScalePointer=0x80 aScaleMode=OUTER_VEC_32F fastAccumulationFlag=1",
                types=("8F_E4M3", "8F_E4M3", "16BF", "16BF"),
            ),
            linear(
                E4M3,
                out_dtype=BF16,
                fast_accumulate=True,
                epilogue=Epilogue(scale_a=Tensor(F32, ""), scale_b=Tensor(F32, "n")),
            ),
        ),
        (
            trace(
                "32F_16BF scaleType=R_32F transA=OP_T transB=OP_N epilogue=EPILOGUE_DEFAULT biasPointer=0x0",
                types=("32F",) * 4,
                each=" batch_count=2 batch_stride=8192 batch_mode=0",
                scalars="alpha=2 beta=0",
            ),
            linear(F32, batch=2, multiply_a=BF16, multiply_b=BF16, epilogue=Epilogue(alpha=True)),
        ),
    ],
)
def test_each_library_is_read_in_its_own_spelling(read, line, problem):
    assert read(line).calls == {problem: 1}


def test_a_trace_that_cannot_show_scales_says_so(read):
    line = trace("32F transA=OP_T transB=OP_N", types=("8F_E4M3", "8F_E4M3", "16F", "16F"))
    assert ["does not show scales" in note for note in read(line).notes] == [True]
    assert not read(trace("32F transA=OP_T transB=OP_N")).notes


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"hipblaslt-bench {SIZES} \\\n", "cut short"),
        (f"hipblaslt-bench {SIZES} $TYPES", "shell variable"),
        (f"hipblaslt-bench {SIZES} --bias_vector ${{MORE}}", "shell variable"),
        ('hipblaslt-bench -m "$M"', "shell variable"),
        (f'BENCH="./hipblaslt-bench {SIZES}"\n\n$BENCH --transA T', "kept in a variable"),
        (f"command=(hipblaslt-bench {SIZES})", "kept in a variable"),
        (f"hipblaslt-bench {SIZES[:-1]}\n4 --transA T", "go on in the next line"),
        (f"hipblaslt-bench {SIZES}\n--use_everything", "'use_everything' is not known"),
        (f"hipblaslt-bench {SIZES} \u2013transA T", "where a flag belongs"),
        (f"hipblaslt-bench {SIZES} --trans_a T", "'trans_a' is not known"),
        (f"hipblaslt-bench {SIZES} --amaxScaleA", "'amaxscalea' is not known"),
        (f"hipblaslt-bench {SIZES} -m 8", "m has several values"),
        (f"hipblaslt-bench {SIZES} --transA 'T", "not closed"),
        (profile("compute_type: c_f32_fast_f8_r"), "compute type"),
        (profile("batch_mode: 2"), "batch mode"),
        (profile("flags: invalid"), "flags"),
        ("- { function: matmul, M: 96, N: 40, K: 64 }", "lacks a size or a type"),
        (trace("32F transa=OP_T")[:-45], "cut short"),
        (trace("32F"), "do not fit"),
        (trace("32F transa=OP_T fillMode=FILL_MODE_LOWER"), "'fillmode' is not known"),
        (trace("32F transa=OP_T", each=" order=ORDER_COL32"), "tiled order"),
        (trace("32F transa=OP_T").replace("computeDesc", "preference=[x=1] computeDesc"), "not a call"),
    ],
)
def test_a_call_that_is_not_understood_whole_is_not_used(read, line, cause):
    with pytest.raises(InvalidInput, match=f"no product to tune .line 1: .*{cause}"):
        read(line)
