"""Measuring trees that a hostile container made."""

import os

from asynccontainer.linux import tree_size
from asynccontainer.linux.descriptors import held
from asynccontainer.linux.paths import remove_tree

MIB = 1 << 20


def measure(path, seconds=60):
    with held(os.open(path, os.O_RDONLY)) as top:
        return tree_size.measure(top, seconds)


def test_a_tree_deeper_than_any_path_is_measured_to_its_end(tmp_path):
    here = os.open(tmp_path, os.O_RDONLY)
    for _ in range(1100):
        with held(here) as parent:
            os.mkdir("deep", dir_fd=parent)
            here = os.open("deep", os.O_RDONLY, dir_fd=parent)
    with held(here), held(os.open("file", os.O_WRONLY | os.O_CREAT, dir_fd=here)) as file:
        os.mkfifo("fifo", dir_fd=here)
        os.symlink("/usr", "link", dir_fd=here)
        before = measure(tmp_path)
        os.write(file, bytes(MIB))
    after = measure(tmp_path)
    remove_tree(tmp_path / "deep")
    assert before.bytes < 16 * MIB
    assert after == (before.bytes + MIB, True)


def test_a_directory_that_is_moved_away_does_not_lead_the_walk_out(tmp_path, monkeypatch):
    top, outside = tmp_path / "top", tmp_path / "outside"
    for name in "ab":
        (top / "middle" / name).mkdir(parents=True)
        (top / "middle" / name / "file").write_bytes(bytes(MIB))
        (outside / name).mkdir(parents=True)
        (outside / name / "file").write_bytes(bytes(4 * MIB))
    scandir = os.scandir

    def move_while_inside(directory):
        path = os.readlink(f"/proc/self/fd/{directory}")
        if os.path.dirname(path) == str(top / "middle") and not (outside / "moved").exists():
            os.rename(path, outside / "moved")
        return scandir(directory)

    monkeypatch.setattr(os, "scandir", move_while_inside)
    size = measure(top)
    assert (size.bytes // MIB, size.is_complete) == (2, True)


def test_a_walk_that_runs_out_of_time_says_so(tmp_path):
    (tmp_path / "file").write_bytes(bytes(MIB))
    assert not measure(tmp_path, seconds=0).is_complete
