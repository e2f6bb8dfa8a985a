"""A repeated call skips its trace, and must still notice whatever would have changed that."""

import numpy as np
import pytest
import torch

import gemmsmith
from gemmsmith.api.dispatch import keys

STEP = 1.0


def shifted(acc, *, h, factor, negates):
    total = acc * factor + h + STEP
    return -total if negates else total, np.sum(total, axis=-1)


def test_a_shortcut_follows_every_argument_and_global(monkeypatch):
    torch.manual_seed(0)
    a, b, h, other = (torch.randint(-3, 4, (8, 8)).float() for _ in range(4))

    def check(out=None, **changes):
        keywords = {"h": h, "factor": 2.0, "negates": False} | changes
        actual = gemmsmith.matmul(a, b, epilogue=shifted, epilogue_args=keywords, out=out)
        expected = shifted((a @ b).numpy(), **(keywords | {"h": keywords["h"].numpy()}))
        for position, (ours, numpys) in enumerate(zip(actual, expected, strict=True)):
            np.testing.assert_array_equal(ours, numpys)
            assert out is None or out[position] is None or out[position] is ours

    for _ in range(2):
        check()
        check(out=(torch.empty(8, 8), None))
    with monkeypatch.context() as patch:
        patch.setattr(keys.Routines, "call", lambda *_: pytest.fail("it took the general way"))
        check(h=other)
        check(out=(torch.empty(8, 8), None))
    with pytest.raises(gemmsmith.Error, match="overlap"):
        check(out=(a, None))
    check(factor=3.0)
    check(negates=True)
    check(h=other[0])
    monkeypatch.setitem(globals(), "STEP", 5.0)
    check()


def test_a_call_with_groups_gets_a_shortcut_too(monkeypatch):
    a, b, h, ends = torch.ones(8, 8), torch.ones(1, 8, 8), torch.ones(8, 8), torch.tensor([8], dtype=torch.int32)
    for is_last in (False, False, True):
        if is_last:
            monkeypatch.setattr(keys.Routines, "call", lambda *_: pytest.fail("it took the general way"))
        result = gemmsmith.grouped_matmul(a, b, ends, epilogue=lambda acc, *, h: acc + h, epilogue_args={"h": h})
        assert (result == 9).all()
