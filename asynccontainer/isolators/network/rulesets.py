"""Following a packet through the rules that `nft` and `iptables-save` print. Nothing here does I/O.

A match that is not understood counts as false, since it singles out some special traffic.
"""

import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from ipaddress import IPv4Address, ip_address, ip_network
from itertools import takewhile
from typing import Any, Literal

# Where a rule sends a packet: "accept", "drop" or "return", or "jump" or "goto" with a chain.
_Verdict = tuple[str, str | None]
_Rule = Callable[["Packet"], _Verdict | None]
# What a form of rule that is unknown here may raise. Advice must never fail a launch.
UNREADABLE = (AttributeError, LookupError, TypeError, ValueError)
_NFT_ENDS = {"accept": "accept", "queue": "accept", "drop": "drop", "reject": "drop"}
_IPTABLES_ENDS = {"ACCEPT": "accept", "NFQUEUE": "accept", "DROP": "drop", "REJECT": "drop"}
_PROTOCOLS = {"tcp": 6, "udp": 17}
# The options of a rule of iptables that say nothing against an ordinary packet.
_NEUTRAL_OPTIONS = ("-m", "--comment", "--limit", "--limit-burst")


@dataclass(frozen=True, kw_only=True)
class Packet:
    """An IPv4 packet at one of netfilter's hooks. `leaves_by` is empty at the input hook."""

    hook: Literal["forward", "input"]
    comes_by: str
    leaves_by: str = ""
    source: IPv4Address
    destination: IPv4Address
    protocol: Literal["tcp", "udp"] = "tcp"
    source_port: int
    port: int
    state: Literal["new", "established"] = "new"
    is_translated: bool = False


@dataclass
class Table:
    """Chains that may jump to each other."""

    chains: dict[str, list[_Rule]] = field(default_factory=dict)
    # The hook and the policy of each chain that the kernel calls.
    hooked: dict[str, tuple[str, str]] = field(default_factory=dict)

    def drops(self, packet: Packet) -> Iterator[tuple[str, bool]]:
        """Each hooked chain that drops the packet, and whether its policy did so and no rule."""
        for name, (hook, policy) in self.hooked.items():
            if hook == packet.hook:
                verdict = self._follow(name, packet)
                if (verdict or policy) == "drop":
                    yield name, verdict is None

    def _follow(self, chain: str, packet: Packet) -> str | None:
        for rule in self.chains.get(chain, ()):
            try:
                answer = rule(packet)
            except UNREADABLE:
                continue
            match answer:
                case ("return", _):
                    return None
                case ("goto", str(target)):
                    return self._follow(target, packet)
                case ("jump", str(target)):
                    if verdict := self._follow(target, packet):
                        return verdict
                case (end, _):
                    return end
        return None


def read_nftables(items: Sequence[Mapping[str, Any]]) -> dict[tuple[str, str], Table]:
    """The IPv4 tables of `nft --json list ruleset`, by family and name."""
    tables: dict[tuple[str, str], Table] = {}
    sets: dict[tuple[str, str], dict[str, Any]] = {}
    for kind, part in (pair for item in items for pair in item.items()):
        if part.get("family") not in ("ip", "inet"):
            continue
        place = part["family"], part.get("table") or part["name"]
        if kind == "table" and "dormant" not in part.get("flags", ()):
            tables[place], sets[place] = Table(), {}
        elif place not in tables:
            continue
        elif kind in ("set", "map"):
            sets[place][f"@{part['name']}"] = part.get("elem", [])
        elif kind == "chain" and part.get("type") == "filter":
            tables[place].hooked[part["name"]] = part["hook"], part["policy"]
        elif kind == "rule":
            rule = partial(_apply_nft_rule, part["expr"], sets[place])
            tables[place].chains.setdefault(part["chain"], []).append(rule)
    return tables


def _apply_nft_rule(
    statements: Sequence[Mapping[str, Any]], sets: Mapping[str, Any], packet: Packet
) -> _Verdict | None:
    for kind, body in (pair for statement in statements for pair in statement.items()):
        if kind == "match":
            value, is_negated = _nft_value(body["left"], packet), body["op"] in ("!=", "!")
            if value is None or body["op"] not in ("==", "!=", "in", "!"):
                return None
            if _is_among(value, body["right"], sets) == is_negated:
                return None
        elif kind == "vmap":
            value, data = _nft_value(body["key"], packet), body["data"]
            for key, verdict in sets[data] if isinstance(data, str) else data["set"]:
                if value is not None and _is_among(value, key, sets):
                    return _apply_nft_rule([verdict], sets, packet)
        elif kind in _NFT_ENDS:
            return _NFT_ENDS[kind], None
        elif kind in ("jump", "goto", "return"):
            return kind, body and body["target"]
        elif kind in ("xt", "meter") or (kind in ("limit", "quota") and "inv" in body):
            return None
    return None


def _nft_value(expression: object, packet: Packet) -> object:
    """What the packet has there, or None if it has no such thing or that is not known."""
    match expression:
        case {"concat": parts}:
            values = tuple(_nft_value(part, packet) for part in parts)
            return None if None in values else values
        case {"meta": {"key": key}}:
            links = dict.fromkeys(("iif", "iifname"), packet.comes_by)
            links |= dict.fromkeys(("oif", "oifname"), packet.leaves_by)
            kinds = {"nfproto": "ipv4", "protocol": "ip", "pkttype": "host"}
            return (links | kinds | {"l4proto": packet.protocol}).get(key)
        case {"ct": {"key": "state"}}:
            return packet.state
        case {"ct": {"key": "status"}}:
            return "dnat" if packet.is_translated else ""
        case {"payload": {"protocol": "ip", "field": name}}:
            addresses = {"saddr": packet.source, "daddr": packet.destination}
            return packet.protocol if name == "protocol" else addresses.get(name)
        case {"payload": {"protocol": kind, "field": name}} if kind in ("th", packet.protocol):
            return {"sport": packet.source_port, "dport": packet.port}.get(name)
    return None


def _is_among(value: Any, pattern: object, sets: Mapping[str, Any]) -> bool:
    match pattern:
        case [*choices] | {"set": [*choices]} | {"|": [*choices]}:
            return any(_is_among(value, choice, sets) for choice in choices)
        case {"elem": {"val": inner}}:
            return _is_among(value, inner, sets)
        case {"concat": parts}:
            return all(_is_among(*pair, sets) for pair in zip(value, parts, strict=True))
        case {"prefix": {"addr": address, "len": length}}:
            return value in ip_network(f"{address}/{length}", strict=False)
        case {"range": [str(low), str(high)]}:
            return isinstance(value, IPv4Address) and (
                int(ip_address(low)) <= int(value) <= int(ip_address(high))
            )
        case {"range": [int(low), int(high)]}:
            return isinstance(value, int) and low <= value <= high
        case str(name) if name in sets:
            return _is_among(value, sets[name], sets)
        case str(text) if text.endswith("*"):
            return str(value).startswith(text[:-1])
    return str(value) == str(pattern) or _PROTOCOLS.get(value, "") == pattern


def read_iptables(saved: str) -> Table:
    """The filter table in what `iptables-save` printed."""
    table = Table()
    for line in saved.partition("*filter\n")[2].partition("\nCOMMIT")[0].splitlines():
        with suppress(ValueError):  # A comment may hold a line break.
            match shlex.split(line):
                case [name, policy, *_] if name.startswith(":"):
                    table.chains[name[1:]] = []
                    if policy != "-":
                        table.hooked[name[1:]] = name[1:].lower(), policy.lower()
                case ["-A", chain, *words] if chain in table.chains:
                    table.chains[chain].append(partial(_apply_iptables_rule, words))
    return table


def _apply_iptables_rule(words: Sequence[str], packet: Packet) -> _Verdict | None:
    conditions = list(takewhile(lambda word: word not in ("-j", "-g"), words))
    action = words[len(conditions) :]
    remaining = iter(conditions)
    for word in remaining:
        is_negated = word == "!"
        option, text = next(remaining, "") if is_negated else word, next(remaining, "")
        matches = option in _NEUTRAL_OPTIONS or _iptables_match(option, text, packet)
        if matches is None or matches == is_negated:
            return None
    if len(action) < 2:
        return None
    target = action[1]
    if target in _IPTABLES_ENDS:
        return _IPTABLES_ENDS[target], None
    # A target that is no chain, such as LOG, is like a jump to an empty one.
    return ("return" if target == "RETURN" else "jump" if action[0] == "-j" else "goto"), target


def _iptables_match(option: str, text: str, packet: Packet) -> bool | None:
    match option:
        case "-i" | "-o":
            name = packet.comes_by if option == "-i" else packet.leaves_by
            return name.startswith(text[:-1]) if text.endswith("+") else name == text
        case "-s" | "-d":
            with suppress(ValueError):  # iptables also takes masks with holes.
                address = packet.source if option == "-s" else packet.destination
                return address in ip_network(text, strict=False)
        case "-p":
            return text in (packet.protocol, str(_PROTOCOLS[packet.protocol]))
        case "--ctstate" | "--state":
            states = text.lower().split(",")
            return packet.state in states or (packet.is_translated and "dnat" in states)
        case "--dport" | "--dports" | "--sport" | "--sports":
            port = packet.port if option.startswith("--d") else packet.source_port
            spans = (each.split(":") for each in text.split(","))
            return any(int(span[0]) <= port <= int(span[-1]) for span in spans)
        case "--dst-type":
            return ("LOCAL" if packet.hook == "input" else "UNICAST") in text.split(",")
    return None
