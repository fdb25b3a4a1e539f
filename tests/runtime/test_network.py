import socket

from tests.support.site import run, sh


async def test_by_default_there_is_only_a_working_loopback(site):
    script = "ls /sys/class/net; cat /sys/class/net/lo/flags; getent hosts $(hostname)"
    async with site.engine() as engine:
        result = await run(engine, sh(script, hostname="box"))
    assert result.stdout.split() == [b"lo", b"0x9", b"127.0.1.1", b"box"]


async def test_only_the_host_network_reaches_the_hosts_loopback(site):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = {"command": ["bash", "-c", f": > /dev/tcp/127.0.0.1/{server.getsockname()[1]}"]}
        async with site.engine() as engine:
            assert (await run(engine, connect | {"network": "host"})).exit_code == 0
            refused = await run(engine, connect)
    assert (refused.exit_code, refused.status.message) == (1, None)


async def test_a_failure_after_reaching_out_says_how_to_get_a_network(site):
    reach_out = "getent hosts example.invalid"
    async with site.engine() as engine:
        assert '"network": "host"' in (await run(engine, sh(reach_out))).status.message
        assert (await run(engine, sh(f"{reach_out}; true"))).status.message is None
