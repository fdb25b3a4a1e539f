"""What a client must tell each new agent again: the environment of a pull, which none stores."""

from __future__ import annotations

from asynccontainer.agent import sockets

TYPE_CHECKING = False
if TYPE_CHECKING:
    from asynccontainer.agent.exchange import Exchange


class Submissions:
    def __init__(self) -> None:
        self._told: dict[str, tuple[dict[str, object], int]] = {}
        self._agent_pid = 0

    def add(self, id: str, params: dict[str, object], exchange: Exchange) -> None:
        self._told[id] = params, exchange.agent_pid

    def discard(self, id: str) -> None:
        self._told.pop(id, None)

    def is_owed(self, id: str) -> bool:
        """Whether the agent of the last connection has yet to be told about this container."""
        return id in self._told and self._told[id][1] != self._agent_pid

    def to_repeat(
        self, exchange: Exchange, connection: sockets.Connection
    ) -> dict[str, object] | None:
        """Asked at each connection, since the agent may also change between two calls."""
        exchange.agent_pid = self._agent_pid = sockets.peer(connection)[0]
        if exchange.ref not in self._told:
            return None
        params, agent_pid = self._told[exchange.ref]
        self.add(exchange.ref, params, exchange)
        return params if exchange.losses or agent_pid != exchange.agent_pid else None
