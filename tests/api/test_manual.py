"""The examples in the pages on Python and the command line run as they are written, and no option is left out."""

import inspect
import pkgutil
import re
import shlex
from dataclasses import fields
from pathlib import Path

import pytest

import gemmsmith
from gemmsmith.api.options import Options
from gemmsmith.cli import main
from gemmsmith.cli.options import ProblemFlags
from gemmsmith.problem.epilogue.activations import FORMULAS

DOCS = Path(__file__).parents[2] / "docs"
LINK = r"\]\((?!https?:)([^)#]*)#?([^)]*)\)"


def examples(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert found
    return "".join(found)


@pytest.mark.parametrize("page", ["api.md", "scaled-and-sparse.md"])
def test_python_examples(page):
    exec(examples(page, "python"), {})


@pytest.mark.parametrize("page", ["cli.md", "scaled-and-sparse.md"])
def test_shell_examples(tmp_path, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    for line in examples(page, "sh").splitlines():
        assert main(shlex.split(line)[1:]) == 0, line


def test_every_name_is_documented():
    api, cli = ((DOCS / page).read_text() for page in ("api.md", "cli.md"))
    assert [name for name in (*gemmsmith.__all__, *Options.__annotations__, *FORMULAS) if f"`{name}" not in api] == []
    flags = [field.name.replace("_", "-") for field in fields(ProblemFlags) if field.name != "settings"]
    assert [flag for flag in flags if f"-{flag}" not in cli] == []


def test_the_readme_example():
    exec(examples("../README.md", "python"), {})


def test_links_between_pages_lead_somewhere():
    pages = [DOCS.parent / "README.md", *DOCS.glob("*.md")]
    links = [(page, *link) for page in pages for link in re.findall(LINK, page.read_text())]
    assert len(links) > 100
    for page, file, anchor in links:
        target = page.parent / file if file else page
        assert target.exists(), (page.name, file)
        assert not anchor or anchor in anchors(target), (page.name, file, anchor)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    ("page", "owner"),
    [
        ("api.md", "gemmsmith"),
        ("scaled-and-sparse.md", "gemmsmith"),
        ("low-bit-weights.md", "gemmsmith:Quantized"),
        ("pytorch.md", "gemmsmith.torch"),
        ("writing-kernels.md", "gemmsmith.lang"),
    ],
)
def test_signatures_in_tables_are_the_code_s(page, owner):
    """A row may leave out parameters. Those that it has must exist, in that order and with those defaults."""
    owner = pkgutil.resolve_name(owner)
    rows = re.findall(r"^\| `(\w+)\((.*?)\)`", (DOCS / page).read_text(), re.MULTILINE)
    rows = [(name, listed) for name, listed in rows if hasattr(owner, name)]
    assert rows
    for name, listed in rows:
        signature = inspect.signature(getattr(owner, name))
        bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
        actual = iter(str(inspect.Signature(bare))[1:-1].replace("'", '"').split(", "))
        for part in (part for part in listed.split(", ") if not part.endswith("...")):
            assert any(part in (each, each.partition("=")[0]) for each in actual), (name, part)
