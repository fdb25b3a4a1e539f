import json
import os
import signal
import subprocess
from errno import EACCES, EINVAL, ENOSYS, EPERM
from pathlib import Path

import anyio
import pytest

from asynccontainer.errors import SpecError
from asynccontainer.isolators.privileges import filters, programs
from asynccontainer.isolators.privileges.default_filter import RELEVANT_CAPABILITIES, default_filter
from tests.support.site import run, sh

ALLOW, ERRNO = "SCMP_ACT_ALLOW", "SCMP_ACT_ERRNO"


@pytest.fixture(scope="module")
def probe_program(tmp_path_factory):
    program = tmp_path_factory.mktemp("probe") / "probe"
    source = Path(__file__).with_name("probe.c")
    subprocess.run(["cc", "-pthread", "-o", program, source], check=True)
    return program


@pytest.fixture
def probe(site, probe_program):
    """Gives the errno of each of the named calls inside a container."""

    async def probe(names, **fields):
        spec = {"command": ["/probe", *names], "volumes": [f"{probe_program}:/probe"], **fields}
        async with site.engine() as engine:
            result = await run(engine, spec)
        assert result.exit_code == 0, result
        return {name: int(n) for name, n in map(str.split, result.stdout.decode().splitlines())}

    return probe


def profile(site, *entries, **keys):
    path = site.path / "profile.json"
    path.write_text(json.dumps({"defaultAction": ALLOW, "syscalls": entries, **keys}))
    return str(path)


def deny(name, **keys):
    return {"names": [name], "action": ERRNO, **keys}


async def test_the_default_filter_allows_ordinary_work_and_denies_the_rest(probe):
    allowed = ("thread", "fork", "unshare_files", "numa", "chroot", "unix", "inet", "netlink")
    denied = ("clone_user", "unshare_user", "keyctl", "io_uring", "vsock", "vsock_high_bits")
    expected = dict.fromkeys(allowed, 0) | dict.fromkeys(denied, EPERM)
    expected |= {"clone3": ENOSYS, "future": ENOSYS}
    assert await probe(expected) == expected


async def test_32_bit_calls_are_filtered_alike(probe, probe_program):
    if (await anyio.run_process([probe_program, "getpid_32"], check=False)).returncode:
        pytest.skip("needs a kernel that runs 32-bit x86 programs")
    expected = {"getpid_32": 0, "unshare_user_32": EPERM}
    assert await probe(expected) == expected


async def test_a_capability_opens_its_calls(probe):
    expected = {"unshare_uts": 0, "clone3": EINVAL, "keyctl": EPERM}
    assert await probe(expected, capabilities={"add": ["SYS_ADMIN"]}) == expected


async def test_unconfined_loads_no_filter(site):
    script = "grep Seccomp_filters /proc/self/status"
    async with site.engine() as engine:
        counts = [
            int((await run(engine, sh(script, seccomp=choice))).stdout.split()[1])
            for choice in ("unconfined", "default")
        ]
    assert counts[1] == counts[0] + 1


@pytest.mark.parametrize("capabilities", [frozenset(), RELEVANT_CAPABILITIES], ids=["none", "all"])
def test_allowing_by_range_gives_the_answers_of_libseccomp(capabilities):
    source = default_filter(capabilities)
    ours, plain = filters.compile_filter(source), filters.compile_by_libseccomp(source)
    names = [name for rule in source.rules for name in rule.names]
    for architecture in (os.uname().machine, *filters.OTHER_ARCHITECTURES):
        token = filters.architecture_token(architecture)
        for number in range(max(map(filters.call_number, names)) + 1):
            for argument in (0, 1, 40, 0x1000_0000):
                call = token, number, argument
                assert programs.evaluate(ours, *call) == programs.evaluate(plain, *call), call


async def test_a_profile_gives_its_errnos_and_looks_at_arguments(site, probe):
    families = [{"index": 0, "op": "SCMP_CMP_EQ", "value": family} for family in (2, 16)]
    uts = [{"index": 0, "op": "SCMP_CMP_MASKED_EQ", "value": 1 << 26, "valueTwo": 1 << 26}]
    path = profile(
        site,
        deny("socket", args=families, errnoRet=EACCES),
        deny("unshare", args=uts, errno="EINVAL"),
        {"name": "chroot", "action": ERRNO, "args": None, "comment": "", "includes": {}},
        deny("a_call_of_next_year"),
    )
    expected = {"unix": 0, "inet": EACCES, "netlink": EACCES, "chroot": EPERM}
    expected |= {"unshare_files": 0, "unshare_uts": EINVAL}
    assert await probe(expected, seccomp=path) == expected


@pytest.mark.parametrize(
    ("keys", "applies"),
    [
        ({"includes": {"caps": ["CAP_KILL"], "arches": ["amd64", "arm64"]}}, True),
        ({"includes": {"caps": ["CAP_KILL", "CAP_SYS_ADMIN"]}}, False),
        ({"includes": {"arches": ["s390x"]}}, False),
        ({"includes": {"minKernel": "4.20"}, "excludes": {"minKernel": "100.0"}}, True),
        ({"excludes": {"caps": ["CAP_KILL", "CAP_SYS_ADMIN"]}}, False),
    ],
)
async def test_includes_and_excludes_choose_the_rules(site, probe, keys, applies):
    path = profile(site, deny("getppid", **keys))
    assert await probe(["getppid"], seccomp=path) == {"getppid": EPERM if applies else 0}


async def test_an_allow_list_needs_little_for_init_and_hides_newer_calls(site, probe):
    init = "clone close execve exit_group ioctl kill mmap munmap newfstatat recvmsg rt_sigaction"
    init += " prctl write"
    init += " rt_sigprocmask rt_sigtimedwait sendmsg setsid wait4"
    program = "arch_prctl brk fstat getrandom lseek mprotect openat pread64 read write futex exit"
    path = profile(
        site,
        {"names": f"{init} {program}".split(), "action": ALLOW},
        defaultAction=ERRNO,
        defaultErrnoRet=EACCES,
        archMap=[{"architecture": "SCMP_ARCH_X86_64", "subArchitectures": ["SCMP_ARCH_X32"]}],
    )
    expected = {"thread": 0, "getppid": EACCES, "clone3": ENOSYS, "future": ENOSYS}
    assert await probe(expected, seccomp=path) == expected


async def test_a_command_killed_by_its_profile_is_told_so(site):
    path = profile(site, {"names": ["uname"], "action": "SCMP_ACT_KILL_PROCESS"})
    async with site.engine() as engine:
        status = (await run(engine, {"command": ["uname"], "seccomp": path})).status
    assert status.signal == signal.SIGSYS
    assert "seccomp profile" in status.message


async def test_a_changed_profile_is_read_again(site, probe):
    for code in (EPERM, EACCES):
        path = profile(site, deny("getppid", errnoRet=code))
        assert await probe(["getppid"], seccomp=path) == {"getppid": code}


def allowing_all_but(*entries):
    return json.dumps({"defaultAction": ALLOW, "syscalls": entries}).encode()


BAD_PROFILES = {
    b"": "line 1 column 1",
    b"\xff\xff\xff": "decode",
    b"[" * 100_000: "cannot use",
    b" " * (2 << 20): "larger than 1 MiB",
    b"{}": "missing required field `defaultAction`",
    b'{"defaultAction": "SCMP_ACT_ALLOW", "syscals": []}': "unknown field `syscals`",
    b'{"defaultAction": "SCMP_ACT_ALOW"}': "SCMP_ACT_ALLOW",
    b'{"defaultAction": "SCMP_ACT_KILL"}': "init needs",
    allowing_all_but({"action": ERRNO}): 'either "names" or "name"',
    allowing_all_but(deny("read\0")): "not the name of a system call",
    allowing_all_but(deny("read", action="SCMP_ACT_NOTIFY")): "unsupported action",
    allowing_all_but(deny("read", errnoRet=70000)): "errnoRet",
    allowing_all_but(deny("read", args=[{"index": 6, "op": "SCMP_CMP_EQ"}])): "index",
    allowing_all_but(deny("read", args=[{"index": 0, "op": "="}])): "unknown op",
    allowing_all_but(deny("kill"), deny("wait4")): "init needs: kill, wait4",
    allowing_all_but(deny("clone3")): "init needs: clone3",
}


async def test_a_bad_profile_is_refused_in_two_lines_that_name_it(site):
    path = site.path / "bad.json"
    async with site.engine() as engine:
        for content, words in BAD_PROFILES.items():
            path.write_bytes(content)
            with pytest.raises(SpecError, match=words) as refusal:
                await run(engine, sh("true", seccomp=str(path)))
            cause, _remedy = str(refusal.value).splitlines()
            assert "bad.json" in cause
        assert await engine.containers(all=True) == []
