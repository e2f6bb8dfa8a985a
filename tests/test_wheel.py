import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_a_wheel_holds_every_file_and_runs_outside_the_checkout(tmp_path):
    pytest.importorskip("setuptools", minversion="77")
    source, installed = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    files = {path.relative_to(source / "src") for path in (source / "src").rglob("*") if path.is_file()}
    offline = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-compile"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", installed, source], check=True)
    assert Path("gemmsmith/py.typed") in files
    assert [path for path in files if not (installed / path).exists()] == []

    command = [installed / "bin/gemmsmith", "run", "-m", "20", "-n", "24", "-k", "40", "--device", "emulator", "--json"]
    environment = {**os.environ, "PYTHONPATH": str(installed), "PYTHONDONTWRITEBYTECODE": ""}
    output = subprocess.check_output(command, cwd=tmp_path, env=environment)
    assert json.loads(output)["passed"]
    assert list((installed / "gemmsmith").rglob("*.pyc"))  # It was this copy that ran.
