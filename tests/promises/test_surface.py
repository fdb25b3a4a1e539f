"""A program written against a release keeps working in every later one."""

import subprocess
import sys
from pathlib import Path

import pytest

LISTING = Path(__file__).with_name("surface.txt")
RECORDED = set(LISTING.read_text().splitlines())


@pytest.fixture(scope="module")
def facts():
    # In a process of its own, since it imports a mock for Ray.
    command = [sys.executable, "-m", "tests.promises.surface"]
    return set(subprocess.check_output(command, cwd=LISTING.parents[2], text=True).splitlines())


def test_nothing_that_was_promised_has_gone_or_changed(facts):
    if broken := sorted(RECORDED - facts):
        advice = "Programs rely on these. Keep them, and add what is new beside them:"
        pytest.fail("\n".join([advice, *broken]), pytrace=False)


def test_nothing_is_public_by_accident(facts):
    if added := sorted(facts - RECORDED):
        advice = (
            "These are new, and once released they stay for ever. Make them private, or document\n"
            "them and run `python -m tests.promises.surface --record`:"
        )
        pytest.fail("\n".join([advice, *added]), pytrace=False)
