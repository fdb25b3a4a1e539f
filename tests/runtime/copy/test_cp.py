from tests.cli.helpers import assert_refused, detach_until_up


def test_cp_goes_both_ways_and_names_what_is_wrong(site):
    id = detach_until_up(site, ["sh", "-c", "mkfifo /tmp/fifo; echo up; sleep 600"])
    (site.path / "a:b").write_text("hello")
    assert site.cli("cp", "./a:b", f"{id}:/tmp", cwd=site.path).returncode == 0
    done = site.cli("cp", f"{id}:/tmp", "out", cwd=site.path)
    assert (done.returncode, "left out: 1" in done.stderr) == (0, True)
    assert (site.path / "out/a:b").read_text() == "hello"

    assert_refused(site.cli("cp", "a", "b"), 1, "ID:PATH")
    assert_refused(site.cli("cp", f"{id}:/tmp", "-"), 1, "tar streams")
    assert_refused(site.cli("cp", f"{id}:/\x1b[2J", site.path), 1, "No such file")
