"""The GPUs that an engine may hand out, and which of them a request can use. No I/O."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from asynccontainer.errors import Error, HostError
from asynccontainer.gpu.devices import Card as Card
from asynccontainer.gpu.placement import best_set
from asynccontainer.gpu.shares import Portion
from asynccontainer.spec import GpuRequest
from asynccontainer.spec.problems import show

# The first architecture on which MPS limits a client.
VOLTA = (7, 0)


@dataclass(frozen=True)
class Demand:
    """A request, as `count` of these `candidates`."""

    candidates: tuple[Card, ...]
    count: int
    description: str

    @cached_property
    def resources(self) -> frozenset[str]:
        return frozenset(card.resource for card in self.candidates)

    def all_but(self, uuids: Set[str]) -> "Demand":
        """Every candidate but these, as long as one is left."""
        rest = tuple(card for card in self.candidates if card.uuid not in uuids)
        return replace(self, candidates=rest, count=len(rest)) if rest else self

    def without(self, uuids: Set[str]) -> "Demand":
        """As many GPUs, from fewer candidates."""
        return replace(self, candidates=tuple(c for c in self.candidates if c.uuid not in uuids))

    def can_be_met(self, full: Set[str], spoken_for: Set[str] = frozenset()) -> bool:
        """Whether enough are neither full (by UUID) nor spoken for (by resource)."""
        return len(self._free(full, spoken_for)) >= self.count

    def choose(
        self, full: Set[str], spoken_for: Set[str], loads: Mapping[str, Portion]
    ) -> list[Card] | None:
        """The GPUs to grant. A share goes to the fullest GPU that has room."""
        free = self._free(full, spoken_for)
        if len(free) < self.count:
            return None
        if shared := [card for card in free if card.uuid in loads]:
            return [max(shared, key=lambda card: loads[card.uuid].share)]
        return best_set(free, self.count)

    def _free(self, full: Set[str], spoken_for: Set[str]) -> list[Card]:
        return [
            card
            for card in self.candidates
            if card.uuid not in full and card.resource not in spoken_for
        ]


class Pool:
    """The GPUs of one engine. `absence` says why there are none, and what to do about it.

    With `is_down`, that is because the driver fails, which may pass.
    """

    def __init__(self, cards: Iterable[Card], absence: str = "", *, is_down: bool = False) -> None:
        self.is_down = is_down
        self.cards = tuple(cards)
        self._absence = absence
        # A long queue asks about the same few requests again and again.
        self.demand = lru_cache(maxsize=1024)(self._demand)
        self.within = lru_cache(maxsize=16)(self._within)

    def _within(self, uuids: frozenset[str]) -> "Pool":
        """The part of the pool that has these UUIDs."""
        return Pool((card for card in self.cards if card.uuid in uuids), self._absence)

    def _demand(self, request: GpuRequest) -> Demand:
        """Raises Error if the pool could never meet the request."""
        wanted = _describe(request)
        if not self.cards:
            kind = HostError if self.is_down else Error
            raise kind(f"cannot grant {wanted}: the pool is empty\n{self._absence}")
        try:
            named = find_cards(self.cards, request.devices, "the pool")
        except LookupError as problem:
            raise Error(f"{problem}\nThe pool has {summarize(self.cards)}.") from None
        fitting = tuple(card for card in named or self.cards if _fits(card, request))
        if request.mps:  # With none left, the launch says what those that fit lack.
            fitting = tuple(filter(_takes_mps_limits, fitting)) or fitting
        count = max(len(fitting), 1) if request.count == "all" else request.count
        if len(fitting) < count:
            raise Error(
                f"cannot grant {wanted}: the pool has {summarize(self.cards)}\n"
                f"{self._advice(request)}; `asynccontainer gpus` lists them."
            )
        return Demand(fitting, count, wanted)

    def _advice(self, request: GpuRequest) -> str:
        profiles = [card.mig.profile for card in self.cards if card.mig]
        if profiles and not request.mig:
            return f'Ask for GPUs that it has, or for slices as "mig": {show(profiles[0])}'
        if request.mig and not profiles:
            return "It has no MIG slices, so make some with nvidia-smi or ask for GPUs"
        if any(_shuts_out(card, request) for card in self.cards):
            return 'Ask for GPUs that it has, with "mps": true to share one in that mode'
        return "Ask for GPUs that it has"


def find_cards(cards: Sequence[Card], names: Iterable[int | str], where: str) -> list[Card]:
    """The cards with these indexes, UUIDs or starts of UUIDs. Raises LookupError."""
    found: dict[Card, int | str] = {}
    for name in names:
        if isinstance(name, int):
            matches = [card for card in cards if card.index == name and not card.mig]
        elif ":" in name:
            matches = [card for card in cards if card.label == name]
        else:
            matches = [card for card in cards if card.uuid.lower().startswith(name.lower())]
            matches = [card for card in matches if card.uuid == name] or matches
        if not matches:
            raise LookupError(f"GPU {name} is not in {where}")
        if len(matches) > 1:
            raise LookupError(f"{name} is the start of several UUIDs; give the whole one")
        if matches[0] in found:
            raise LookupError(f"GPU {found[matches[0]]} is listed twice, also as {name}")
        found[matches[0]] = name
    return list(found)


def summarize(cards: Sequence[Card]) -> str:
    """Such as "2 x H100 with 80 GiB (index 0, 1); 1 x unhealthy: GPU is lost (index 2)"."""
    kinds = [_kind(card) for card in cards]
    parts = []
    for kind, count in Counter(kinds).items():
        indexes = (card.label for card, its in zip(cards, kinds, strict=True) if its == kind)
        parts.append(f"{count} x {kind} (index {', '.join(indexes)})")
    return "; ".join(parts) or "no GPU"


def _kind(card: Card) -> str:
    if card.problem:
        return f"unhealthy: {card.problem}"
    if card.partitioned:
        return f"{card.name or 'unknown model'} in MIG mode, never granted whole"
    memory = "unknown memory" if card.memory is None else _size(card.memory)
    if card.mig:
        return f"MIG slice {card.mig.profile} with {memory}"
    mode = " in exclusive compute mode" if card.exclusive else ""
    return f"{card.name or 'unknown model'} with {memory}{mode}"


def _fits(card: Card, request: GpuRequest) -> bool:
    if request.mig:
        is_of_its_kind = card.mig is not None and card.mig.profile.lower() == request.mig
    else:
        is_of_its_kind = card.mig is None or bool(request.devices)
    return (
        card.grantable
        and is_of_its_kind
        and not _shuts_out(card, request)
        and (card.memory or 0) >= (request.min_memory or 0)
        and (request.model or "").casefold() in (card.name or "").casefold()
    )


def _takes_mps_limits(card: Card) -> bool:
    return card.memory is not None and (card.compute_capability or VOLTA) >= VOLTA


def _shuts_out(card: Card, request: GpuRequest) -> bool:
    """Whether a second holder would find the GPU busy."""
    return card.exclusive and request.fraction < 1 and not request.mps


def _describe(request: GpuRequest) -> str:
    noun = ("MIG slice" if request.mig else "GPU") + ("" if request.count == 1 else "s")
    if request.devices:
        words = [noun, ", ".join(map(str, request.devices))]
    else:
        words = [str(request.count), noun]
    if request.share:
        words.insert(0, f"a share of {request.share} of")
    if request.mig:
        words.append(f"of profile {show(request.mig)}")
    if request.model:
        words.append(f"of model {show(request.model)}")
    if request.min_memory:
        words.append(f"with at least {_size(request.min_memory)}")
    return " ".join(words)


def _size(size: int) -> str:
    # Exact enough to show why a card sold as "80GB" has less than 80 GiB.
    return f"{size >> 20} MiB" if size % (1 << 30) else f"{size >> 30} GiB"
