"""Examples that build on earlier ones, in the pages that have no test of their own."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import gemmsmith
from gemmsmith.cli import main

DOCS = Path(__file__).parents[1] / "docs"
ELSEWHERE = ("api.md", "scaled-and-sparse.md", "writing-kernels.md")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


PAGES = [page for page in sorted(DOCS.glob("*.md")) if blocks(page, "python") and page.name not in ELSEWHERE]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_examples_run(page):
    """A page may take `a`, `b` and a `model` for granted."""
    a, b = np.ones((16, 128), np.float16), np.ones((16, 128), np.float16).T
    given = {"gemmsmith": gemmsmith, "np": np, "a": a, "b": b}
    if page.name == "pytorch.md":
        given["model"] = pytest.importorskip("torch").nn.Linear(8, 8)
    for block in blocks(page, "python"):
        exec(block, given)


def test_every_command_in_the_manual_has_real_flags(capsys):
    """Many need a GPU or the reader's own files. Asking for help checks each flag's name, and runs nothing."""
    texts = [page.read_text() for page in (DOCS.parent / "README.md", *DOCS.glob("*.md"))]
    lines = {line for text in texts for line in re.findall(r"(?:^\$? ?|`)gemmsmith (\w[^`#\n|]*)", text, re.MULTILINE)}
    commands = [shlex.split(line) for line in lines if " -" in line and not line.rstrip().endswith(".")]
    assert len(commands) > 15
    for command in commands:
        main([*command, "1", "--help"])
        assert "No such" not in capsys.readouterr().err, command
