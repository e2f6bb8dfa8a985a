import errno
import os
import stat
import zipfile
from dataclasses import replace

import pytest

from gemmsmith import Error
from gemmsmith.backends import CompiledKernel
from gemmsmith.cli import main
from gemmsmith.ir import Signature
from gemmsmith.problem import Epilogue, dense_problem
from gemmsmith.problem.dtypes import BF16
from gemmsmith.runtime import cache
from gemmsmith.selection import ranked
from gemmsmith.solution import geometry
from gemmsmith.targets import target_named

TARGET = target_named("gfx942")
SIGNATURE = Signature(name="kernel", params=(), threads=64, shared_bytes=0)
KERNEL = CompiledKernel(signature=SIGNATURE, source="s_endpgm", binary=bytes(range(256)) * 1200, registers=4)
RUN = ["run", "-m", "16", "-n", "16", "-k", "16", "--target", "gfx942"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMSMITH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def fetch(key="key"):
    """Whether it had to be compiled."""
    compiled = []
    assert cache.cached(key, TARGET, lambda: compiled.append(key) or KERNEL) == KERNEL
    return bool(compiled)


def failing(error):
    def fail(*arguments, **options):
        raise error

    return fail


def test_a_kernel_is_compiled_once_into_a_private_folder(folder):
    assert [fetch(), fetch(), fetch("other")] == [True, False, True]
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    with zipfile.ZipFile(next(folder.iterdir())) as entry:
        assert entry.namelist() == ["kernel.json", "source", "binary"]


def test_the_key_follows_everything_that_changes_the_code():
    problem = dense_problem(64, 64, 64, BF16)
    solution = ranked(problem, TARGET, fixed={"tile_m": 32, "tile_n": 32, "tile_k": 32})[0]
    scaled = replace(problem.type, epilogue=Epilogue(alpha=True))
    geometries = [
        geometry(problem.type, solution, TARGET),
        geometry(scaled, solution, TARGET),
        geometry(problem.type, replace(solution, tile_k=64), TARGET),
        geometry(problem.type, solution, target_named("gfx942:xnack-")),
    ]
    assert len({cache.kernel_key(g, role) for g in geometries for role in ("gemm", "finish")}) == 8


def test_another_generator_or_assembler_compiles_afresh(folder, monkeypatch):
    fetch()
    monkeypatch.setattr(cache, "generator_digest", lambda: "next release")
    assert fetch()
    monkeypatch.setattr(cache, "assembler_identity", lambda target: "next assembler")
    assert fetch()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_sixteen_processes_fill_one_empty_cache(folder):
    cache.generator_digest()
    gate, opener = os.pipe()
    children = []
    for _ in range(16):
        if not (child := os.fork()):
            status = 1
            try:
                os.close(opener)
                os.read(gate, 1)
                for key in "abcd" * 2:
                    fetch(key)
                status = 0
            finally:
                os._exit(status)
        children.append(child)
    os.close(opener)
    os.close(gate)
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * 16
    assert len(list(folder.iterdir())) == 4
    assert not any(map(fetch, "abcd"))


def test_a_damaged_entry_is_rebuilt(folder):
    fetch()
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    for damaged in (b"", whole[:100], whole[:-1], whole[:5000] + b"flip" + whole[5004:]):
        path.write_bytes(damaged)
        assert [fetch(), fetch()] == [True, False]


def test_the_least_recently_used_go_at_the_size_limit(folder, monkeypatch):
    monkeypatch.setenv("GEMMSMITH_CACHE_MIB", "1")
    for key in "abcad":
        fetch(key)
        for path in folder.iterdir():  # The file system's clock may tick more slowly than this loop.
            os.utime(path, (0, path.stat().st_mtime - 10))
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 2**20
    assert [fetch(key) for key in "acdb"] == [False, False, False, True]


def test_drafts_of_killed_processes_and_old_sources_are_cleared(folder):
    folder.mkdir(0o700)
    for name in ("tmp00000old.draft", "tmp0000live.draft"):
        (folder / name).mkdir()
    os.utime(folder / "tmp00000old.draft", (0, 0))
    fetch("other")
    assert [path.name for path in folder.glob("*.draft")] == ["tmp0000live.draft"]
    for number in range(cache.KEPT_SOURCES + 4):
        os.utime(latest := cache.source_folder(f"{number:012x}"), (0, number))
    assert len(list(latest.parent.iterdir())) == cache.KEPT_SOURCES
    assert latest.exists()


def test_the_users_own_files_in_the_folder_are_never_deleted(folder, monkeypatch):
    monkeypatch.setenv("GEMMSMITH_CACHE_MIB", "0")
    own = [folder / "linux.kernel", folder / "paper.draft" / "text", folder / "sources" / "project" / "main.c"]
    for path in own:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.write_text("mine")
        os.utime(path.parent, (0, 0))
    fetch()
    for number in range(cache.KEPT_SOURCES + 1):
        cache.source_folder(f"{number:012x}")
    assert [path.read_text() for path in own] == ["mine"] * 3


def test_settings_as_a_container_gives_them(tmp_path, monkeypatch):
    for name, text in {"HOME": str(tmp_path), "GEMMSMITH_CACHE": "~/kernels", "GEMMSMITH_CACHE_MIB": ""}.items():
        monkeypatch.setenv(name, text)
    fetch()
    assert len(list((tmp_path / "kernels").iterdir())) == 1
    monkeypatch.delenv("HOME")
    monkeypatch.setattr("pwd.getpwuid", failing(KeyError()))
    with pytest.raises(Error, match="needs a home folder"):
        fetch()
    monkeypatch.setenv("GEMMSMITH_CACHE", str(tmp_path / "kernels"))
    assert not fetch()


@pytest.mark.parametrize("mode", [0o707, 0o770])
def test_a_folder_that_others_can_write_is_refused(folder, monkeypatch, mode):
    folder.mkdir()
    folder.chmod(mode)
    monkeypatch.setattr(os, "getgid", lambda: os.getuid() + 1)
    with pytest.raises(Error, match="folder of your own"):
        fetch()


def test_a_read_only_cache_serves_what_it_has(folder, monkeypatch):
    fetch()
    monkeypatch.setattr(os, "mkdir", failing(OSError(errno.EROFS, "Read-only file system")))
    monkeypatch.setattr(os, "utime", failing(OSError(errno.EROFS, "Read-only file system")))
    monkeypatch.setattr(os, "open", failing(OSError(errno.EROFS, "Read-only file system")))
    assert not fetch()
    with pytest.raises(Error, match="Read-only file system; set GEMMSMITH_CACHE"):
        fetch("other")


@pytest.mark.parametrize(
    ("error", "raised"),
    [(OSError(errno.ENOSPC, "No space left on device"), Error), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_full_disk_or_ctrl_c_damages_nothing(folder, monkeypatch, error, raised):
    fetch()
    before = list(folder.iterdir())
    with monkeypatch.context() as patch:
        patch.setattr(zipfile.ZipFile, "writestr", failing(error))
        with pytest.raises(raised):
            fetch("other")
    assert list(folder.iterdir()) == before
    assert [fetch(), fetch("other")] == [False, True]


def test_ctrl_c_and_a_missing_assembler_end_in_one_line(folder, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr("gemmsmith.cli.run.prepare", failing(KeyboardInterrupt()))
        assert main(RUN) == 130
    assert capsys.readouterr().err == "gemmsmith: interrupted\n"
    monkeypatch.setenv("GEMMSMITH_LLVM", str(folder / "nowhere"))
    assert main(RUN) == 2
    assert "GEMMSMITH_LLVM" in capsys.readouterr().err
