import os
import shutil

import pytest

from asynccontainer.errors import Error
from asynccontainer.isolators.privileges.isolator import choose_capabilities
from asynccontainer.linux.capabilities import NAMES, held_capabilities, mask_of
from asynccontainer.spec import Capabilities
from tests.support.needs import IS_ROOT
from tests.support.site import run, sh

DEFAULT = 0xA80425FB & ~mask_of(["NET_RAW", "MKNOD"])  # Docker's mask, less those two.
FOR_PING = mask_of(["NET_RAW"])
EVERY = held_capabilities() if IS_ROOT else mask_of(NAMES)


async def status_of(site, pid="self", **fields):
    async with site.engine() as engine:
        result = await run(engine, sh(f"grep -E '^(Cap|NoNew)' /proc/{pid}/status", **fields))
    lines = result.stdout.decode().splitlines()
    return {name: int(value, 16) for name, value in (line.split(":") for line in lines)}


@pytest.mark.parametrize(
    ("changes", "mask"),
    [
        ({}, DEFAULT),
        ({"add": ["net_raw"], "drop": ["CAP_CHOWN"]}, DEFAULT ^ mask_of(["NET_RAW", "CHOWN"])),
        ({"drop": ["ALL"]}, 0),
        ({"drop": ["ALL"], "add": ["KILL"]}, mask_of(["KILL"])),
        ({"add": ["ALL"], "drop": ["KILL"]}, EVERY & ~mask_of(["KILL"])),
    ],
)
@pytest.mark.parametrize("pid", ["self", 1])
async def test_the_command_and_init_have_exactly_what_was_asked(site, changes, mask, pid):
    granted = dict.fromkeys(("CapPrm", "CapEff", "CapBnd"), mask)
    if "ALL" not in changes.get("drop", ()):
        granted["CapBnd"] |= FOR_PING
    expected = granted | {"CapInh": 0, "CapAmb": 0, "NoNewPrivs": 1}
    assert await status_of(site, pid, capabilities=changes) == expected


async def test_another_user_than_root_holds_no_capability(site):
    status = await status_of(site, user="1000:1000")
    assert (status["CapPrm"], status["CapEff"], status["CapBnd"]) == (0, 0, DEFAULT | FOR_PING)


async def test_where_programs_may_gain_privileges_the_bounding_set_has_no_net_raw(site):
    status = await status_of(site, no_new_privileges=False)
    assert (status["CapPrm"], status["CapBnd"]) == (DEFAULT, DEFAULT)


async def test_a_container_that_is_set_up_for_a_debugger_can_fix_its_address_layout(site):
    ways = [{"capabilities": {"drop": ["NET_RAW"]}}, {"seccomp": "unconfined"}, {"user": "1000"}]
    async with site.engine() as engine:
        for fields in ways:
            result = await run(engine, sh("setarch -R cat /proc/self/personality", **fields))
            assert result.stdout == b"00040000\n", fields


async def test_a_setuid_program_gains_nothing(site):
    os.chmod(program := shutil.copy("/usr/bin/id", site.path), 0o4755)
    async with site.engine() as engine:
        result = await run(engine, sh("/id -u", user="1000:1000", volumes=[f"{program}:/id"]))
    assert result.stdout == b"1000\n"


def test_a_capability_that_the_engine_lacks_is_refused_only_when_named():
    available = mask_of(NAMES) & ~mask_of(["SYS_NICE", "CHOWN"])
    with pytest.raises(Error, match="SYS_NICE, which the engine itself lacks"):
        choose_capabilities(Capabilities(add=("SYS_NICE",)), available)
    assert choose_capabilities(Capabilities(add=("ALL",)), available) == available
    assert choose_capabilities(Capabilities(), available) == DEFAULT & available
