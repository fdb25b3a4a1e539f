"""The life of a container, as one table of phases. Each phase shows as one public state."""

from enum import Enum, auto

from asynccontainer.status import State


class Phase(Enum):
    """Where a container is in its life."""

    # Being checked, and not yet on disk. Callers other than its submitter do not see it.
    SUBMITTED = auto()
    REFUSED = auto()
    PROVISIONING = auto()
    # Provisioned and holding nothing, until somebody starts it.
    CREATED = auto()
    # Not yet in the queue: it waits for its `after`, a place in its array or a back-off's end.
    BLOCKED = auto()
    # In the queue. No round of the scheduler has refused a QUEUED one yet; a WAITING one, it has.
    QUEUED = auto()
    WAITING = auto()
    # Out of the queue and holding nothing, since the host could not launch it.
    DEFERRED = auto()
    # Holding its resources, until any pause before a restart is over.
    ADMITTED = auto()
    PREPARING = auto()
    ISOLATING = auto()
    # Its start mark is on disk, so its command may have begun.
    STARTING = auto()
    RUNNING = auto()
    # Running, with its processes frozen. It keeps all that it holds.
    PAUSED = auto()
    DESTROYING = auto()
    # Ended, with a clean-up that is being retried. HIDDEN is the same after `rm`.
    UNCLEAN = auto()
    HIDDEN = auto()
    TERMINATED = auto()
    REMOVED = auto()


class Trigger(Enum):
    """What moves a container from one phase to the next."""

    ACCEPT = auto()
    REFUSE = auto()
    PROVISION = auto()
    CREATE = auto()
    # A caller starts a container that is created or has ended.
    RESUBMIT = auto()
    BLOCK = auto()
    UNBLOCK = auto()
    HOLD_BACK = auto()
    ADMIT = auto()
    PREPARE = auto()
    ISOLATE = auto()
    MARK = auto()
    START = auto()
    PAUSE = auto()
    UNPAUSE = auto()
    # An attempt is over, whether or not its command ran.
    END = auto()
    # Another launch follows: from the beginning, with what it holds, or after the host's fault.
    RETRY = auto()
    RESTART = auto()
    DEFER = auto()
    CLEAN = auto()
    FAIL_TO_CLEAN = auto()
    REMOVE = auto()


# On the way to the start mark. Here a stop aborts the launch.
LAUNCHING = frozenset(
    (
        *(Phase.PROVISIONING, Phase.BLOCKED, Phase.QUEUED, Phase.WAITING, Phase.DEFERRED),
        *(Phase.CREATED, Phase.ADMITTED, Phase.PREPARING, Phase.ISOLATING),
    )
)
# From its plan until its command has started.
BEING_BUILT = (Phase.PREPARING, Phase.ISOLATING, Phase.STARTING)

TRANSITIONS: dict[tuple[Phase, Trigger], Phase] = {
    (Phase.SUBMITTED, Trigger.ACCEPT): Phase.PROVISIONING,
    (Phase.SUBMITTED, Trigger.REFUSE): Phase.REFUSED,
    (Phase.PROVISIONING, Trigger.PROVISION): Phase.QUEUED,
    (Phase.PROVISIONING, Trigger.BLOCK): Phase.BLOCKED,
    (Phase.PROVISIONING, Trigger.CREATE): Phase.CREATED,
    (Phase.CREATED, Trigger.RESUBMIT): Phase.PROVISIONING,
    (Phase.TERMINATED, Trigger.RESUBMIT): Phase.PROVISIONING,
    (Phase.BLOCKED, Trigger.UNBLOCK): Phase.QUEUED,
    (Phase.QUEUED, Trigger.HOLD_BACK): Phase.WAITING,
    (Phase.QUEUED, Trigger.ADMIT): Phase.ADMITTED,
    (Phase.WAITING, Trigger.ADMIT): Phase.ADMITTED,
    (Phase.DEFERRED, Trigger.RETRY): Phase.PROVISIONING,
    (Phase.ADMITTED, Trigger.PREPARE): Phase.PREPARING,
    # What a restart had kept has left the pool, as a faulty GPU does, or another waits for it.
    (Phase.ADMITTED, Trigger.RETRY): Phase.PROVISIONING,
    (Phase.PREPARING, Trigger.ISOLATE): Phase.ISOLATING,
    (Phase.ISOLATING, Trigger.MARK): Phase.STARTING,
    (Phase.STARTING, Trigger.START): Phase.RUNNING,
    (Phase.RUNNING, Trigger.PAUSE): Phase.PAUSED,
    # A new engine finds it paused.
    (Phase.STARTING, Trigger.PAUSE): Phase.PAUSED,
    (Phase.PAUSED, Trigger.UNPAUSE): Phase.RUNNING,
    **{(phase, Trigger.END): Phase.DESTROYING for phase in LAUNCHING},
    (Phase.STARTING, Trigger.END): Phase.DESTROYING,
    (Phase.RUNNING, Trigger.END): Phase.DESTROYING,
    (Phase.PAUSED, Trigger.END): Phase.DESTROYING,
    (Phase.DESTROYING, Trigger.RETRY): Phase.PROVISIONING,
    (Phase.DESTROYING, Trigger.RESTART): Phase.ADMITTED,
    (Phase.DESTROYING, Trigger.DEFER): Phase.DEFERRED,
    (Phase.DESTROYING, Trigger.CLEAN): Phase.TERMINATED,
    (Phase.DESTROYING, Trigger.FAIL_TO_CLEAN): Phase.UNCLEAN,
    (Phase.UNCLEAN, Trigger.CLEAN): Phase.TERMINATED,
    (Phase.UNCLEAN, Trigger.REMOVE): Phase.HIDDEN,
    (Phase.HIDDEN, Trigger.CLEAN): Phase.REMOVED,
    (Phase.TERMINATED, Trigger.REMOVE): Phase.REMOVED,
}

STATES: dict[Phase, State] = {
    Phase.SUBMITTED: State.PROVISIONING,
    Phase.REFUSED: State.TERMINATED,
    Phase.PROVISIONING: State.PROVISIONING,
    Phase.CREATED: State.CREATED,
    Phase.BLOCKED: State.QUEUED,
    Phase.QUEUED: State.QUEUED,
    Phase.WAITING: State.QUEUED,
    Phase.DEFERRED: State.QUEUED,
    Phase.ADMITTED: State.QUEUED,
    Phase.PREPARING: State.PREPARING,
    Phase.ISOLATING: State.ISOLATING,
    Phase.STARTING: State.ISOLATING,
    Phase.RUNNING: State.RUNNING,
    Phase.PAUSED: State.PAUSED,
    Phase.DESTROYING: State.DESTROYING,
    Phase.UNCLEAN: State.TERMINATED,
    Phase.HIDDEN: State.TERMINATED,
    Phase.TERMINATED: State.TERMINATED,
    Phase.REMOVED: State.TERMINATED,
}
