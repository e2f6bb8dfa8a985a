"""Files that come through a pipe, which can be read only once."""

import os

import pytest
from formats.tensile.tensile_files import command, config, logic


@pytest.fixture
def piped():
    reading, writing = os.pipe()

    def piped(content):
        os.write(writing, content)
        os.close(writing)
        return f"/dev/fd/{reading}"

    yield piped
    os.close(reading)


def test_a_workload_is_read_from_its_first_line(piped, capsys):
    status, report = command(capsys, "tune", piped(b"M,N,K\n8,16,32\n"), "--dry-run", "--target", "gfx942")
    assert (status, [row["n"] for row in report["problems"]]) == (0, [16])


def test_a_config_is_built(piped, tmp_path, capsys):
    status, report = command(capsys, "build", piped(config(tmp_path).read_bytes()), "-o", tmp_path / "out")
    assert (status, report["built"]) == (0, 1)


def test_a_logic_file_is_imported(piped, tmp_path, capsys):
    path = logic(tmp_path, [[[64, 64, 1, 64], [0, 1.0]]])
    status, report = command(capsys, "convert", piped(path.read_bytes()), "-o", tmp_path / "library.json")
    assert (status, report["imported"]) == (0, 1)
