"""Memory and load of the cards, read when somebody asks and never waited for long."""

import asyncio
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import anyio

from asynccontainer.gpu.devices import Card
from asynccontainer.gpu.nvml.client import Nvml, NvmlError
from asynccontainer.gpu.nvml.samples import Sample, sample

# A report on many containers shares one round.
_FRESH_SECONDS = 0.5
_CARD_SECONDS = 1
# A helper that hangs in the driver may never end, so such a card is not asked again at once.
_SHUN_SECONDS = 60


class Sampler:
    """Each round has a helper of its own, so none is left to keep the GPUs open."""

    def __init__(self) -> None:
        self._round: asyncio.Task[None] | None = None
        self._began = self._ended = -math.inf
        self._readings: dict[str, Sample] = {}
        self._shunned_until: dict[str, float] = {}

    async def read(
        self, library: Path, cards: Sequence[Card], patience: float
    ) -> Mapping[str, Sample]:
        """By UUID, for those that answer within `patience` seconds of the round's start."""
        now = time.monotonic()
        if self._round is None or (self._round.done() and now > self._ended + _FRESH_SECONDS):
            self._began, self._readings = now, {}
            self._round = asyncio.create_task(self._go_round(library, cards))
        readings = self._readings
        await asyncio.wait([self._round], timeout=max(self._began + patience - now, 0))
        return readings

    async def close(self) -> None:
        if self._round:
            self._round.cancel()
            await asyncio.wait([self._round])

    async def _go_round(self, library: Path, cards: Sequence[Card]) -> None:
        nvml, is_started = Nvml(library), False
        try:
            with suppress(NvmlError, OSError):
                for card in cards:
                    if card.problem or self._shunned_until.get(card.uuid, 0) > time.monotonic():
                        continue
                    if not is_started:  # It may take seconds, which are no card's fault.
                        await nvml.start()
                    is_started = await self._ask(nvml, card)
        finally:
            await nvml.close()
            self._ended = time.monotonic()

    async def _ask(self, nvml: Nvml, card: Card) -> bool:
        """Whether the helper is still there."""
        with anyio.move_on_after(_CARD_SECONDS), suppress(NvmlError):
            self._readings |= await sample(nvml, [card.uuid])
            return True
        self._shunned_until[card.uuid] = time.monotonic() + _SHUN_SECONDS
        return False
