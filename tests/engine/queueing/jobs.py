"""The jobs that the queue's tests submit, and ways to follow them."""

from contextlib import aclosing

from asynccontainer.protocol.frames import new_id
from asynccontainer.spec import parse_spec
from tests.support.site import sh

SLEEP = "sleep 600 & wait"


def job(gpus=0, script="exec sleep 600", **fields):
    return sh(script, resources={"gpus": gpus}, **fields)


def gated(gate, gpus, script, *holds, **fields):
    return gate.spec(script, *holds, resources={"gpus": gpus}, **fields)


async def submit_many(engine, *specs):
    return await engine.submit_many(list(map(parse_spec, specs)), ids=[new_id() for _ in specs])


async def until(engine, ref, state, **fields):
    """Its first status with that state and those values."""
    async with aclosing(engine.changes(ref)) as changes:
        async for status in changes:
            if has(vars(status), state, fields):
                return status
    raise AssertionError(status)


def has(status, state, fields):
    return status["state"] == state and all(status[key] == fields[key] for key in fields)


async def states(engine, *refs):
    return [(await engine.status(ref)).state for ref in refs]
