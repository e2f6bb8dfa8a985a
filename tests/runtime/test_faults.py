"""Real faults, in a process of the command's own. `test_cache.py` strikes at chosen moments instead."""

import os
import resource
import signal
import subprocess
import sys
import time

import pytest

from gemmsmith.cli import main

PROBLEM = ["-m", "16", "-n", "16", "-k", "16", "--target", "gfx942"]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMSMITH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(os.path.abspath, sys.path)))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "cache"


def start(*arguments, **options):
    command = [sys.executable, "-B", "-m", "gemmsmith", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.endswith("lock")}


def with_room_for(size):
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def test_with_no_room_generate_keeps_the_files_that_were_there(cache, tmp_path):
    assert main(["generate", *PROBLEM, "--name", "k", "-o", "out"]) == 0
    before = contents(tmp_path / "out")
    for extra, remedy in (([], "choose another folder"), (["--bias"], "set TMPDIR")):  # Cached, and not.
        process = start("generate", *PROBLEM, *extra, "--name", "k", "-o", "out", preexec_fn=with_room_for(2000))
        (message,) = process.communicate()[1].splitlines()
        assert (process.returncode, remedy in message) == (2, True), message
        assert contents(tmp_path / "out") == before
    assert [path.suffix for path in cache.iterdir()] == [".kernel"]


def test_ctrl_c_ends_a_search_in_one_line_and_leaves_no_process(cache, tmp_path):
    psutil = pytest.importorskip("psutil")
    (tmp_path / "shapes.csv").write_text("M,N,K\n64,64,64\n")
    tune = ["tune", "shapes.csv", "-o", "tuned.json", "--target", "gfx942", "--device", "emulator", "--jobs", "1"]
    process = start(*tune, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    while not list(cache.glob("*.kernel")):
        assert process.poll() is None
        time.sleep(0.02)
    workers = psutil.Process(process.pid).children()
    process.send_signal(signal.SIGINT)
    assert (process.communicate(timeout=60)[1], process.returncode) == ("gemmsmith: interrupted\n", 130)
    assert workers
    assert not any(worker.is_running() for worker in workers)
    assert main([*tune, "--dry-run"]) == 0
