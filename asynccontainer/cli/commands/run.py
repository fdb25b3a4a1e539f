"""`run`: `launch`, from Docker's flags."""

import json
import os
from types import SimpleNamespace

from asynccontainer.cli import run_spec
from asynccontainer.cli.commands.launch import launch_spec
from asynccontainer.cli.display import output
from asynccontainer.cli.run_mounts import Mounts
from asynccontainer.client.blocking import Client
from asynccontainer.errors import SpecError


def run(arguments: SimpleNamespace, settings: dict[str, str]) -> int:
    mounts = Mounts(settings.get("state_dir"))
    spec = run_spec.build(arguments, mounts)
    # The check is slow to import, so where a bad line can do no harm it is left to the agent.
    if arguments.print_spec or mounts.missing:
        run_spec.check(spec, mounts)
    else:
        Client(settings).start_unless(lambda: run_spec.check(spec, mounts))
    if arguments.print_spec:
        output.write_json(spec)
        for path in mounts.missing:
            output.note(f"make the folder {path} before you launch this spec")
        return 0
    mounts.make_missing()
    try:
        return launch_spec(
            json.dumps(spec).encode(),
            settings,
            base=os.getcwd(),
            origin="the flags",
            detach=arguments.detach,
            rm=arguments.rm,
            interactive=arguments.interactive,
            tty=arguments.tty,
        )
    except SpecError:
        run_spec.check(spec, mounts)
        raise
