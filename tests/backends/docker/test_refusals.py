"""What needs no daemon."""

import subprocess
import sys

import pytest

from asynccontainer import Containerizer, LaunchError, SpecError
from asynccontainer.backends.docker import refusals
from asynccontainer.spec import parse_spec

DOCKER = {"containerizer": "docker", "image": "busy"}


@pytest.mark.parametrize(
    ("fields", "where"),
    [
        ({"image": None, "rootfs": "/", "command": "true"}, "rootfs"),
        ({"image": "oci:/absent", "pull": "never"}, "image"),
        ({"argv0": "name"}, "argv0"),
        ({"network": "bridge", "allow": ["host"]}, "allow"),
        ({"isolators": {"probe": {}}}, "isolators"),
        ({"resources": {"gpus": {"share": "1/2"}}}, "resources.gpus.share"),
        ({"resources": {"gpus": {"memory": "1G"}}}, "resources.gpus.memory"),
        ({"resources": {"gpus": {"cpu_affinity": True}}}, "resources.gpus.cpu_affinity"),
        ({"rlimits": {"as": 1 << 30}}, "rlimits.as"),
        ({"labels": {"asynccontainer.engine": "other"}}, "labels"),
        ({"env": {"DOCKER_HOST": "a\nb"}}, "env"),
        ({"env": {"LD_PRELOAD": "a\nb"}}, "env"),
        ({"env": {"PATH": "a" * 70_000}}, "env"),
    ],
)
def test_what_docker_cannot_honour_is_refused(fields, where):
    with pytest.raises(SpecError, match=f"^{where}: "):
        refusals.check(parse_spec(DOCKER | fields))


@pytest.mark.anyio
async def test_without_the_command_the_error_names_the_package(site):
    async with Containerizer(**site.settings, docker=site.path / "absent") as engine:
        with pytest.raises(LaunchError, match=r"docker\.io"):
            await engine.run(DOCKER)
        with pytest.raises(SpecError, match=r"^resources\.gpus\.share: "):
            await engine.run(DOCKER | {"resources": {"gpus": {"share": "1/2"}}})


def test_native_containers_load_nothing_of_it(site):
    program = f"""if True:
        import asyncio, sys, asynccontainer
        async def main():
            async with asynccontainer.Containerizer(**{site.settings!r}) as engine:
                await engine.run({{"command": "true"}})
        asyncio.run(main())
        ours = ("asynccontainer.backends.docker", "asynccontainer.runtime.docker")
        print([name for name in sys.modules if name.startswith(ours)])
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
