"""Removing a tree that somebody else can still change."""

import os

import pytest

from asynccontainer.linux.paths import remove_tree


def test_a_directory_that_is_moved_does_not_lead_the_removal_out_of_its_tree(tmp_path, monkeypatch):
    store, list_directory = tmp_path / "store", os.listdir
    tree = store / "volume"
    (tree / "a/b").mkdir(parents=True)
    for file in (tree / "a/b/file", tree / "precious", store / "precious"):
        file.touch()

    def list_and_move(directory):
        names = sorted(list_directory(directory), reverse=True)  # The last is removed first.
        if names == ["file"]:
            (tree / "a/b").rename(tree / "b")
        return names

    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", list_and_move)
        with pytest.raises(OSError, match="was moved"):
            remove_tree(tree)
    assert (store / "precious").exists()
    remove_tree(tree)
    assert os.listdir(store) == ["precious"]
