"""The life of a container, as one table."""

from enum import StrEnum, auto

from asynccontainer.status import State


class Event(StrEnum):
    PROVISIONED = auto()
    ADMITTED = auto()
    BUILT = auto()
    STARTED = auto()
    ENDED = auto()
    RETRIED = auto()
    RESTARTED = auto()
    DEFERRED = auto()
    CLEANED = auto()


TRANSITIONS: dict[tuple[State, Event], State] = {
    (State.PROVISIONING, Event.PROVISIONED): State.QUEUED,
    (State.PROVISIONING, Event.ENDED): State.DESTROYING,
    (State.QUEUED, Event.ADMITTED): State.PREPARING,
    (State.QUEUED, Event.ENDED): State.DESTROYING,
    (State.PREPARING, Event.BUILT): State.ISOLATING,
    (State.PREPARING, Event.ENDED): State.DESTROYING,
    (State.ISOLATING, Event.STARTED): State.RUNNING,
    (State.ISOLATING, Event.ENDED): State.DESTROYING,
    (State.RUNNING, Event.ENDED): State.DESTROYING,
    # A recovered container may be found here already.
    (State.DESTROYING, Event.ENDED): State.DESTROYING,
    # An attempt that a crash cut short before its command could start, or a restart that has
    # given its reservation back.
    (State.DESTROYING, Event.RETRIED): State.PROVISIONING,
    # A restart that keeps its reservation, and waits only for its back-off.
    (State.DESTROYING, Event.RESTARTED): State.QUEUED,
    # A launch that the host could not carry out. It holds nothing until it is tried again.
    (State.DESTROYING, Event.DEFERRED): State.QUEUED,
    (State.QUEUED, Event.RETRIED): State.PROVISIONING,
    (State.DESTROYING, Event.CLEANED): State.TERMINATED,
}


class InvalidTransition(Exception):
    pass


def advance(state: State, event: Event) -> State:
    if (state, event) not in TRANSITIONS:
        raise InvalidTransition(f"'{event}' is not valid for a {state} container")
    return TRANSITIONS[state, event]
