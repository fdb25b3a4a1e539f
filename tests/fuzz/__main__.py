"""Every input must give a result or one of our own errors, under caps on memory and time."""

import argparse
import hashlib
import logging
import os
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from random import Random

_KEPT = Path(".cache/fuzz")


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", help="parsers by name (default: all)")
    parser.add_argument("--seconds", type=int, default=15, help="for each parser, with atheris")
    parser.add_argument("--inputs", type=int, help="this many for each parser, without atheris")
    parser.add_argument("--seed", type=int, default=0, help="with atheris, 0 picks one")
    parser.add_argument("--replay", type=Path, help="try this one input")
    options = parser.parse_args()
    is_guided = options.inputs is None and options.replay is None
    if is_guided:
        import atheris
    with atheris.instrument_imports(include=["asynccontainer"]) if is_guided else nullcontext():
        import asynccontainer.spec.formats.mesos  # noqa: F401
        from tests.fuzz import trial
        from tests.fuzz.targets import TARGETS
    if options.replay and len(options.targets) != 1:
        parser.error("name the one parser that --replay is for")
    if unknown := set(options.targets) - set(TARGETS):
        parser.error(f"unknown parser {unknown.pop()!r}; use {', '.join(TARGETS)}")
    logging.disable()
    replayed = options.replay and options.replay.read_bytes()
    kept = None
    if is_guided:
        _KEPT.mkdir(parents=True, exist_ok=True)
        kept = os.open(_KEPT, os.O_PATH)  # Opened now, it stays writable.
    trial.confine()
    is_sound = True
    for name in options.targets or TARGETS:
        target = TARGETS[name]
        if is_guided:
            is_sound &= _guided(name, target, options, kept)
            continue
        attempt = trial.Trial(target.parse)
        if options.replay:
            attempt(replayed)
        else:
            _seeded(target, attempt, options)
        print(f"{name}: {attempt.results} results, {attempt.refusals} refusals")
        is_sound &= not attempt.faults
    return 0 if is_sound else 1


def _seeded(target, attempt, options):
    for seed in target.seeds:
        target.parse(target.encode(seed))  # A seed that is refused would test little.
    random = Random(options.seed)
    for _ in range(options.inputs):
        attempt(target.draw(random))


def _guided(name, target, options, kept):
    """libFuzzer ends its process, so each parser gets one."""
    sys.stdout.flush()
    faults, tell = os.pipe()
    if pid := os.fork():
        os.close(tell)
        with open(faults, "rb") as told:
            count = len(told.read())
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        log = Path(f"/proc/self/fd/{kept}/{name}.log").read_text(errors="replace")
        summary = f"crashed; see {_KEPT}/{name}.log" if code else log[log.rindex("Done ") :].strip()
        print(f"{name}: {count} faults. {summary.splitlines()[0]}")
        return not code and not count

    import atheris

    from tests.fuzz import trial

    def keep(data):
        file = f"{name}-{hashlib.sha256(data).hexdigest()[:12]}"
        Path(f"/proc/self/fd/{kept}/{file}").write_bytes(data)
        print(f"  again: make fuzz ARGS='{name} --replay {_KEPT / file}'", flush=True)
        os.write(tell, b"!")

    os.dup2(os.open(f"{name}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644, dir_fd=kept), 2)
    os.mkdir(corpus := f"corpus-{name}")
    for number, seed in enumerate(target.seeds):
        Path(corpus, str(number)).write_bytes(target.encode(seed))
    flags = {
        "max_total_time": options.seconds,
        "seed": options.seed,
        "max_len": 1 << 15,
        "len_control": 0,
        "timeout": 20 * trial.MOST_SECONDS,  # For a hang that no signal handler can end.
        "artifact_prefix": f"/proc/self/fd/{kept}/{name}-",
    }
    attempt = trial.Trial(target.parse, keep)
    for data in target.stretched():
        attempt(data)
    atheris.Setup(
        ["fuzz", corpus, *(f"-{flag}={value}" for flag, value in flags.items())],
        attempt.__call__,
        custom_mutator=partial(_mutate, atheris, target),
    )
    atheris.Fuzz()
    os._exit(1)


def _mutate(atheris, target, data, most, seed):
    random = Random(seed)
    if random.random() < 0.5:
        return target.draw(random)[:most]
    return atheris.Mutate(data, min(len(data) + 64, most))


if __name__ == "__main__":
    sys.exit(main())
