"""What cannot be fused is refused with its cause, and with the user's line."""

import inspect
import math

import numpy as np
import pytest

import gemmsmith
from gemmsmith.errors import InvalidInput, Unsupported

A, B = np.ones((6, 4), "f4"), np.ones((4, 12), "f4")
CAPTURED = np.array([3.0, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8])


def call(function, arguments=None, **options):
    return gemmsmith.matmul(
        A, B, epilogue=function, epilogue_args=arguments, target="sm_80", device="emulator", **options
    )


AT_THE_LINE = [
    (lambda acc: np.cumsum(acc, axis=-1), Unsupported, "cannot fuse cumsum"),
    (lambda acc: acc - acc.max(-1, keepdims=True), Unsupported, "a reduction cannot be used on the product"),
    (lambda acc: acc.sum(), Unsupported, "along whole rows"),
    (lambda acc: acc.reshape(6, 3, 4).sum(-1), Unsupported, "along whole rows"),
    (lambda acc: acc.sum(-1).sum(), Unsupported, "reduced again"),
    (lambda acc: acc[1:], Unsupported, "does not line up"),
    (lambda acc: acc[::-1], Unsupported, "not rows or batches"),
    (lambda acc: acc[:, :4], Unsupported, "4 columns cannot come from a product with 12"),
    (lambda acc: acc[:, :6] * acc[:, 1::2], Unsupported, "in one way throughout"),
    (lambda acc: acc.astype(int), Unsupported, r"result of int64; use .astype\(numpy.int32\)"),
    (lambda acc: (acc > 0).astype(bool), Unsupported, "no kernel writes a result of bool"),
    (lambda acc: acc.T, Unsupported, "cannot use .T"),
    (lambda acc: acc if acc > 0 else -acc, Unsupported, "cannot branch"),
    (lambda acc: math.exp(acc), Unsupported, "not math's"),
    (lambda acc: acc * CAPTURED, Unsupported, "pass it in epilogue_args"),
    (lambda acc: acc * np.outer(np.arange(6), np.arange(12)), Unsupported, "pass it in epilogue_args"),
    (lambda acc: np.exp(acc, out=acc), InvalidInput, "exp takes no out="),
    (lambda acc: acc + np.ones(5), InvalidInput, r"\(6, 12\) and \(5,\) do not broadcast"),
    (lambda acc: np.split(acc, 5, axis=1), InvalidInput, "into 5 equal parts"),
    (lambda acc: acc.sum(axis=2), InvalidInput, "AxisError"),
    (lambda acc: gemmsmith.quantize(acc, "e4m3_128x128"), Unsupported, "cannot quantize to e4m3_128x128"),
]


@pytest.mark.parametrize(("function", "error", "cause"), AT_THE_LINE)
def test_the_line_is_named(function, error, cause):
    with pytest.raises(error, match=cause) as caught:
        call(function)
    assert f"test_refusals.py, line {inspect.getsourcelines(function)[1]}: (lambda acc" in str(caught.value)


def test_an_input_of_the_wrong_shape():
    with pytest.raises(InvalidInput, match=r"(?s)\(6, 12\) and \(6,\) do not broadcast.*acc \+ h"):
        call(lambda acc, *, h: acc + h, {"h": np.ones(6, "f4")})


@pytest.mark.parametrize("bad", [12, -13])
def test_an_index_out_of_range(bad):
    index = np.array([0, 11, -12, bad, 0, 0])
    with pytest.raises(InvalidInput, match=rf"(?s)epilogue_args\['index'\]\[3\] is {bad}, out of range.*arange"):
        call(lambda acc, *, index: acc[np.arange(6), index], {"index": index})


@pytest.mark.parametrize(
    ("function", "arguments", "options", "cause"),
    [
        ("gelu", None, {}, "use activation"),
        (None, {"h": A}, {}, "epilogue_args are the keywords"),
        (lambda acc, *, h: acc, {"g": A}, {}, r"it takes \(acc, \*, h\)"),
        (lambda acc, *, h: acc, {"h": [1.0]}, {}, r"epilogue_args\['h'\] is a list"),
        (lambda acc: acc, None, {"in0": A}, "argument 'in0'"),
        (lambda acc: None, None, {}, "returns a NoneType"),
        (lambda acc: acc, None, {"activation": "relu"}, "takes the place of activation"),
        (lambda acc: (acc, acc), None, {"out": np.ones((6, 12), "f4")}, "returns 2 arrays, but out has 1"),
        (lambda acc: (acc, acc.sum(0)), None, {"out": (None, np.ones(6, "f4"))}, r"out\[1\] is f32 of shape \(6,\)"),
        (lambda acc: acc.sum(0), None, {"out_dtype": "f16"}, "the epilogue returns none"),
        (lambda acc: acc.sum(0), None, {"out": B[0]}, "out overlaps b"),
    ],
)
def test_arguments_that_do_not_fit(function, arguments, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        call(function, arguments, **options)


def test_a_list_of_products_takes_no_function():
    with pytest.raises(Unsupported, match="matmul_list takes no epilogue"):
        gemmsmith.matmul_list([A], [B], epilogue=lambda acc: acc)


def test_a_refusal_is_about_the_parameter_that_was_asked_for():
    a, b = np.ones((8, 32), "f2"), np.ones((2, 32, 128), "f2")
    options = {"epilogue": lambda acc: gemmsmith.quantize(acc, "e4m3_1x128"), "target": "gfx1201"}
    with pytest.raises(Unsupported, match="Stream-K needs tiles of one depth"):
        gemmsmith.grouped_matmul(a, b, [3, 8], solution={"stream_k": 1}, **options)
