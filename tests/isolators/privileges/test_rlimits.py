import resource

from tests.support.site import run, sh


async def test_rlimits_are_set_as_asked(site):
    rlimits = {"nofile": [100, 200], "memlock": "64K", "core": "unlimited"}
    spec = sh("ulimit -Sn; ulimit -Hn; ulimit -l; ulimit -c", rlimits=rlimits)
    async with site.engine() as engine:
        assert (await run(engine, spec)).stdout.split() == [b"100", b"200", b"64", b"unlimited"]


async def test_the_engines_soft_limits_do_not_reach_the_command(site):
    async def limits():
        async with site.engine() as engine:
            return (await run(engine, sh("cat /proc/self/limits"))).stdout

    before = await limits()
    odd = {resource.RLIMIT_NOFILE: 777, resource.RLIMIT_MEMLOCK: 0, resource.RLIMIT_FSIZE: 1 << 40}
    saved = {number: resource.getrlimit(number) for number in odd}
    try:
        for number, soft in odd.items():
            resource.setrlimit(number, (soft, saved[number][1]))
        assert b"Max open files" in before
        assert await limits() == before
    finally:
        for number, pair in saved.items():
            resource.setrlimit(number, pair)


async def test_a_limit_that_cannot_be_set_is_refused_with_the_highest_that_can(site):
    async with site.engine() as engine:
        status = (await run(engine, sh("true", rlimits={"nofile": "unlimited"}))).status
        assert status.reason == "launch_failed"
        cause = status.message.splitlines()[0]
        assert cause.startswith("cannot set rlimits.nofile to unlimited")
        highest = cause.split()[-1]
        result = await run(engine, sh("ulimit -n", rlimits={"nofile": int(highest)}))
    assert result.stdout.decode().strip() == highest
