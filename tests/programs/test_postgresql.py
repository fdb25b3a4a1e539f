"""PostgreSQL keeps its data in a named volume."""

from asynccontainer import Containerizer
from tests.support.images import file, layer

HOME = "/var/lib/postgresql"
# Like the official image's, it makes a cluster in a volume that has none.
ENTRYPOINT = f"""#!/bin/sh -e
PATH=$PATH:$(echo /usr/lib/postgresql/*/bin)
[ -e {HOME}/data/PG_VERSION ] || initdb --no-sync {HOME}/data
exec postgres -D {HOME}/data
"""


async def query(container, statement):
    ready = "until pg_isready -q; do sleep 0.1; done"
    result = await container.exec(["sh", "-c", f'{ready}; psql -qAtc "$0"', statement], timeout=120)
    assert result.exit_code == 0, result.stderr
    return result.stdout.decode().strip()


async def test_its_rows_outlast_a_stop_a_start_and_the_container(site, debian_image):
    image = debian_image(
        "postgresql",
        layer(file("entrypoint", ENTRYPOINT, mode=0o755)),
        Cmd=["/entrypoint"],
        User="postgres",
        StopSignal="SIGINT",
        Volumes={HOME: {}, "/var/run/postgresql": {}},
    )
    spec = {"image": image, "read_only": True, "volumes": [{"volume": "rows", "target": HOME}]}
    async with Containerizer(**site.settings) as engine:
        server = await engine.launch(spec)
        await query(server, "create table runs (loss real); insert into runs values (0.25)")
        assert (await server.stop()).exit_code == 0
        await server.start()
        assert (
            await query(server, "insert into runs values (0.5); select sum(loss) from runs")
            == "0.75"
        )

        await server.remove(force=True, volumes=True)
        async with engine.open(spec) as successor:
            assert await query(successor, "select count(*) from runs") == "2"
        assert await engine.volumes.prune(all=True) == ["rows"]
