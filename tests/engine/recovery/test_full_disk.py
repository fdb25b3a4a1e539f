import subprocess
import sys

import pytest

from tests.support.site import sh

# The reserve is emptied and its room taken, as a container that goes on writing would do.
SCRIPT = """
    ac() { "$0" -m asynccontainer "$@"; }
    start() { "$0" -m asynccontainer agent > "$ready" & agent=$!; read _ < "$ready"; }
    crash() { kill -9 $agent; wait $agent; }
    names() { ac ps -a --json | "$0" -c 'if True:
        import json, sys
        print(",".join(each["name"] + ":" + each["state"] for each in json.load(sys.stdin)))'; }
    ready=$(realpath "$1/../ready"); mkfifo "$ready"
    mount -t tmpfs -o size=8m,mode=700 tmpfs "$1"
    start
    for name in holder removed stopped; do ac launch -d --name $name "$2" > /dev/null; done
    : > "$1/reserve"; cat /dev/zero > "$1/big"
    ac rm -f removed > /dev/null; ac stop stopped > /dev/null
    ac launch -d --name refused "$2"; echo $?
    crash; rm "$1/big"; start; names
    ac rm -f stopped holder > /dev/null
    crash; start; echo "[$(names)]"
    ac agent stop
"""


@pytest.mark.needs_root("it mounts a file system")
def test_what_was_told_on_a_full_disk_holds_after_a_crash(rig, site):
    site.state_dir.mkdir()
    spec = site.spec_file(sh("sleep 200", resources={"gpus": 2}))
    command = ["unshare", "--mount", "bash", "-c", SCRIPT, sys.executable, site.state_dir, spec]
    done = subprocess.run(command, env=site.env, capture_output=True, text=True)
    assert done.stdout.split() == ["125", "holder:running,stopped:terminated", "[]"], done.stderr


@pytest.mark.needs_root("it mounts a file system")
def test_a_root_that_a_full_disk_made_read_only_is_refused(tmp_path):
    script = """
        mount -t tmpfs -o nr_inodes=16 tmpfs "$1"; cd "$1"
        mkdir layer box box/upper box/work; touch $(seq 16) 2> /dev/null
        "$0" -c "$2" "$1"
    """
    program = """if True:
        import sys
        from asynccontainer.runtime.init.overlay import mount_over
        mount_over(f"{sys.argv[1]}/box", [f"{sys.argv[1]}/layer"], False)
    """
    command = ["unshare", "--mount", "sh", "-c", script, sys.executable, tmp_path, program]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "as happens when the disk is full" in done.stderr
