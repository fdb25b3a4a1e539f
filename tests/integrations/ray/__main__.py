"""Runs these tests in network, mount and pid namespaces of their own. Arguments go to pytest."""

import os
import sys

from tests.benchmarks.harness.enclosure import REAPER, UNSHARE

PREPARE = 'mount -t tmpfs tmpfs /run && mount -t tmpfs tmpfs /dev/shm && exec "$@"'
PYTEST = [sys.executable, "-m", "pytest", os.path.dirname(__file__), *sys.argv[1:]]

os.environ["TEST_LANE"] = "ray"
os.execvp(UNSHARE[0], [*UNSHARE, "sh", "-c", PREPARE, "sh", *REAPER, *PYTEST])
