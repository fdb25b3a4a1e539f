"""Looking at a site's agent from outside, and killing it."""

import os
import select
from contextlib import suppress

import psutil

from asynccontainer.linux.descriptors import pidfd_open
from asynccontainer.protocol import sockets


def dial(site):
    """A blocking connection to the agent, or None if there is no agent."""
    return sockets.connect(str(site.state_dir / "agent.sock"))


def agent_pid(site):
    if connection := dial(site):
        with connection:
            return sockets.peer(connection)[0]
    return None


def watchdogs(site):
    """The processes that would restart the site's agent."""
    return [
        process
        for process in psutil.process_iter(["cmdline"])
        if str(site.state_dir) in (words := process.info["cmdline"] or [])
        and any("agent.watchdog" in word for word in words)
    ]


def kill_agent(site, agent=None):
    """Kill the agent and its watchdog, so that it stays dead. `agent` is its `Popen`, if any."""
    process = psutil.Process(agent.pid if agent else agent_pid(site) or -1)
    process.suspend()  # Or it would replace its watchdog.
    for each in [*watchdogs(site), process]:
        kill(each)
    if agent:
        agent.wait()


def kill(process):
    """Kill a `psutil.Process`, and wait until it has ended."""
    with suppress(psutil.NoSuchProcess, ProcessLookupError):
        pidfd = pidfd_open(process.pid)
        try:
            process.kill()
            assert select.select([pidfd], [], [], 60)[0]
        finally:
            os.close(pidfd)
