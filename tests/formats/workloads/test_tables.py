import io
import random
import sys

import numpy as np
import pytest

from gemmsmith.cli import main
from gemmsmith.errors import InvalidInput
from gemmsmith.formats.workloads.template import Template
from gemmsmith.problem import Activation, Epilogue, Tensor, dense_problem
from gemmsmith.problem.dtypes import BF16, C128, E2M1, E2M3, E4M3, F16, F32, TF32

NAMED = {dense_problem(16, 6144, 4096, F16): ["up proj"], dense_problem(197, 2304, 768, F16): ["qkv"]}
HIPBLASLT = (
    "[0]:transA,transB,grouped_gemm,batch_count,m,n,k,alpha,lda,stride_a,beta,ldb,stride_b,ldc,stride_c,ldd,stride_d,"
    "a_type,b_type,c_type,d_type,compute_type,scaleA,scaleB,scaleC,scaleD,amaxD,activation_type,bias_vector,bias_type,"
    "rotating_buffer,hipblaslt-Gflops,hipblaslt-GB/s,us\n"
    "    T,N,0,1,96,40,64,1,64,6144,0,64,2560,96,3840,96,3840,f16_r,f16_r,f32_r,f32_r,f32_r,0,0,0,0,0,relu,1,"
    "non-supported type,0,45.1,3.2,10.9\n"
)
CUTLASS = "Problem,Provider,OperationKind,Operation,Status,gemm_kind,m,n,k,A,B,C,D,alpha,beta,op_class,accum,Runtime\n"


@pytest.mark.parametrize(
    "text",
    [
        "      name    M     N     K dtype\n0  up proj   16  6144  4096  fp16\n1      qkv  197  2304   768  fp16\n",
        "           M     N     K dtype\nname\nup proj   16  6144  4096  fp16\nqkv      197  2304   768  fp16\n",
        "     M     N     K note data type     name\n0   16  6144  4096           fp16  up proj\n"
        "1  197  2304   768  a b      fp16      qkv\n\n[2 rows x 6 columns]\n",
        "name       M     N     K  dtype      time (ms)\n=======  ===  ====  ====  =======  ===========\n"
        "up proj   16  6144  4096  fp16             1.5\nqkv      197  2304   768  fp16             NaN\n",
        "shape: (2, 5)\n┌──┬──┐\n│ name ┆ M ┆ N ┆ K ┆ dtype │\n│ --- ┆ --- ┆ --- ┆ --- ┆ --- │\n"
        "│ str ┆ i64 ┆ i64 ┆ i64 ┆ str │\n╞══╪══╡\n│ up proj ┆ 16 ┆ 6144 ┆ 4096 ┆ f16 │\n"
        "│ qkv ┆ 197 ┆ 2304 ┆ 768 ┆ f16 │\n└──┴──┘\n",
        ",name,M,N,K,dtype,bias\n0,up proj,16.0,6144,4096,torch.float16,False\n1,qkv,197,2304,768,float16,NaN\n",
        "\\hline\n name & M & N & K & dtype \\\\\n up proj & 16 & 6144 & 4096 & half \\\\\n"
        " qkv & 197 & 2304 & 768 & half \\\\\n\\hline\n",
        '[{"name":"up proj","M":16,"N":6144,"K":4096,"dtype":"f16"},\n'
        '{"name":"qkv","M":197,"N":2304,"K":768,"dtype":"f16","bias":null}]',
        '{"name":"up proj","M":16,"N":6144,"K":4096,"dtype":"f16"}\n'
        '{"name":"qkv","M":197,"N":2304,"K":768,"dtype":"f16"}\n',
        '{"name":{"0":"up proj","1":"qkv"},"M":{"0":16,"1":197},"N":{"0":6144,"1":2304},"K":{"0":4096,"1":768},'
        '"dtype":{"0":"f16","1":"f16"}}',
        "[{'name': np.str_('up proj'), 'M': np.int64(16), 'N': 6144, 'K': 4096, 'dtype': torch.float16, 'ms': nan},\n"
        " {'name': 'qkv', 'M': 197, 'N': 2304, 'K': 768, 'dtype': 'f16', 'ms': np.float64(nan)}]",
        "{'name': ['up proj', 'qkv'], 'm': [16, 197], 'n': [6144, 2304], 'k': [4096, 768], 'dtype': ['f16', 'f16']}",
    ],
)
def test_tables_are_read_as_pythons_tools_print_and_save_them(read, text):
    assert {problem: demand.names for problem, demand in read(text).demands.items()} == NAMED


def test_numpys_text_files_are_read(read):
    np.savetxt(text := io.StringIO(), [[16, 6144, 4096], [197, 2304, 768]], header="M N K")
    assert read(text.getvalue(), {"dtype": "f16"}).calls.keys() == NAMED.keys()


def test_hipblaslt_benchs_results_give_each_problem_once(read):
    found = read(f"hipBLASLt version: 1000\n{HIPBLASLT}    --Solution index: 7\nWinner: \n{HIPBLASLT}")
    epilogue = Epilogue(bias=Tensor(F32, "n"), activations=(Activation("relu"),))
    assert found.calls == {dense_problem(40, 96, 64, F16, out_dtype=F32, epilogue=epilogue): 1}


def test_rocblas_benchs_results_need_a_type(read):
    text = "transA,transB,M,N,K,alpha,lda,beta,ldb,ldc,rocblas-Gflops,us\nT,N,96,40,64,1,64,0,64,96, 4.5, 9\n"
    assert read(text, {"dtype": "f32"}).calls == {dense_problem(40, 96, 64, F32): 1}
    with pytest.raises(InvalidInput, match="line 2: the row has no type"):
        read(text)


def test_the_cutlass_profilers_results_are_read(read):
    rows = (
        "1,CUTLASS,gemm,a,success,universal,96,40,64,f16:row,f16:column,f32:column,f32:column,1,0,tensorop,f32,1\n"
        "1,CUTLASS,gemm,b,success,universal,96,40,64,f16:row,f16:column,f32:column,f32:column,1,0,tensorop,f32,2\n"
        "2,CUTLASS,gemm,c,success,universal,96,40,64,bf16:row,bf16:row,void:row,bf16:row,1,1,tensorop,f32,1\n"
        "3,CUTLASS,gemm,s1688tf32gemm,success,gemm,96,40,64,f32:row,f32:column,f32:row,f32:row,1,0,tensorop,f32,1\n"
        "4,CUTLASS,spgemm,d,success,sparse,96,40,64,f16:row,f16:column,f16:row,f16:row,1,0,tensorop,f32,1\n"
    )
    found = read("Arguments: --m=96 --n=40 --k=64\n" * 120 + CUTLASS + rows)
    assert found.calls == {
        dense_problem(40, 96, 64, F16, out_dtype=F32): 1,
        dense_problem(96, 40, 64, BF16, layout="rrr"): 1,
        dense_problem(96, 40, 64, TF32): 1,
    }
    assert "CUTLASS's 'spgemm' is not supported" in found.passed_over


def test_columns_of_types_and_strides_are_understood_without_transposes(read):
    (problem,) = read("M,N,K,a_type,b_type,d_type,lda\n8,16,32,f16_r,f16_r,f32_r,34\n").calls
    assert (problem.sizes["m"], problem.type.a.dtype, problem.type.d.dtype) == (8, F16, F32)
    assert (problem.type.a.align, problem.type.b.align) == (4, 16)


@pytest.mark.parametrize("title", ["dtype", "in_dtype"])
def test_d_type_beside_the_operands_type_is_the_results(read, title):
    (problem,) = read(f"M,N,K,{title},d_type\n8,16,32,f16,f32\n").calls
    assert (problem.type.a.dtype, problem.type.d.dtype) == (F16, F32)


def test_only_a_row_that_adds_up_is_a_total(read):
    found = read("name,M,N,K\nup,8,8,8\nsum,16,32,64\nSum,24,40,72\nTotal,,,\n")
    assert [demand.names for demand in found.demands.values()] == [["up"], ["sum"]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,M,N,K\nentrée,1,2,3\n".encode("cp1252"), "line 2: a cell is not UTF-8"),
        ("M,N,K,weights\n1,2,3,fp8_e4m3\n", "line 2: the column 'weights' holds the type"),
        *(
            (f"M,N,K,kind\n1,2,3,{cell}\n", "line 2: the column 'kind' holds the type")
            for cell in ("FP8 (E4M3)", "bf16/fp32", "w4a16", "s8", "tl.float16", "<class 'numpy.float16'>")
        ),
        ("M,N,K,case\n1,2,3,NT\n", "line 2: the column 'case' holds the layout"),
        ("M,N,K,fused\n1,2,3,gelu\n", "line 2: the column 'fused' holds the epilogue"),
        ("M,N,K,experts\n1,2,3,8\n", "line 2: the column 'experts' could change"),
        ("M,N,K,A,B\n1,2,3,f16,f16\n", "line 2: A is 'f16', not a type and an order"),
        ("M,N,K,transA,layout\n1,2,3,T,rrr\n", "line 2: both the layout and the transposes"),
        ("      M    N    K\n0     1    2    3\n..  ...  ...  ...\n", "line 3: the table was shortened"),
        ("   M  N  K  ...  time\n0  1  2  3  ...     4\n", "line 1: the table was shortened"),
        ("  dtype  \\\n0  fp16\n\n   M  N  K\n0  1  2  3\n", "line 4: the table was shortened"),
        ('[{"M": 1, "N": 2, "K": 3}, {"M": 1, "N": 2}]', "row 2: it lacks M, N or K"),
        ('[{"M": 1, "N": 2, "K": 3},\n', "not valid JSON at line 2"),
    ],
)
def test_what_could_change_the_problem_is_never_ignored(read, text, message):
    with pytest.raises(InvalidInput, match=message):
        read(text)


def test_a_name_prints_on_an_ascii_terminal(tmp_path, monkeypatch):
    (tmp_path / "shapes.csv").write_text("name,M,N,K\nentrée,8,8,8\n", encoding="utf-8")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True))
    assert main(["tune", str(tmp_path / "shapes.csv"), "--dry-run", "--target", "gfx942"]) == 0
    assert rb"entr\xe9e" in sys.stdout.buffer.getvalue()


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (C128, {"layout": "crc"}),
        (E2M3, {"dtype_b": E2M1, "scaling": "mx"}),
        (E4M3, {"scaling": ("1x128", "128x128")}),
        (F16, {"sparse": "a", "epilogue": Epilogue(bias=Tensor(F16, "n"))}),
    ],
)
def test_a_remembered_alignment_is_the_one_that_would_be_worked_out(dtype, options):
    chance, problem_type = random.Random(0), dense_problem(1024, 1024, 1024, dtype, batch=2, **options).type
    dense, spaced = Template(problem_type), Template(problem_type)
    for _ in range(250):
        m, n, k, leading = (chance.choice((1, 2, 3, 6, 48, 80, 600, 2**19 + 16, 2**20)) for _ in range(4))
        k *= problem_type.k_multiple
        assert dense.problem(m, n, k, 2, {}) == dense_problem(m, n, k, dtype, batch=2, **options)
        spacing = {"a": (leading, chance.choice((None, 0, -32, 32, 33)))}
        assert spaced.problem(m, n, k, 2, spacing) == Template(problem_type).problem(m, n, k, 2, spacing)
