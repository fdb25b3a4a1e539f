"""Which of the free GPUs go together best. No I/O.

A set scores the sum of its pairs. Of the sets with the best score, the one that leaves the best
score among the rest wins, and then the one with the lowest indexes.
"""

import struct
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from itertools import combinations
from operator import add, mul

from asynccontainer.gpu.devices import Device, Link, Pcie

# Up to this many devices, every set is tried.
_MOST_DEVICES = 16
# Among so many, each weight is more than all the lesser ones can add up to, and a set's value
# fits in 64 bits.
_NVLINK, _ALIKE, _OWN = 1 << 11, 1 << 24, 1 << 32
_MOST_NVLINKS = 64
_NEARNESS = {level: 2 * steps for steps, level in enumerate(reversed(Pcie))}
_NO_LINK = Link()


def best_set(free: Sequence[Device], count: int) -> list[Device]:
    """`count` of the devices, in their order."""
    if count >= len(free):
        return list(free)
    scores = [[0] * len(free) for _ in free]
    for one, other in combinations(range(len(free)), 2):
        scores[one][other] = scores[other][one] = _score(free[one], free[other])
    if count == 1:
        return [free[min(range(len(free)), key=lambda one: sum(scores[one]))]]
    devices = list(free)
    while len(devices) > max(count, _MOST_DEVICES):
        worst = min(reversed(range(len(devices))), key=lambda one: sum(scores[one]))
        del devices[worst], scores[worst]
        for row in scores:
            del row[worst]
    return devices if len(devices) == count else [devices[one] for one in _search(scores, count)]


def _score(one: Device, other: Device) -> int:
    link = one.links.get(other.uuid, _NO_LINK)
    return (
        _ALIKE * (one.name == other.name)
        + _NVLINK * min(link.nvlinks, _MOST_NVLINKS)
        + (0 if link.pcie is None else _NEARNESS[link.pcie])
        + (one.numa_node is not None and one.numa_node == other.numa_node)
    )


def _search(scores: list[list[int]], count: int) -> list[int]:
    """Try every set, as a head from the first half of the devices and a tail from the second.

    A loop over the 12,870 sets of 8 among 16 would stall the engine. So the values of all tails
    lie side by side in one integer, 64 bits each, and one addition adds a device to them all.
    """
    half = len(scores) // 2
    ties = [sum(row) for row in scores]
    # Between sets of one score, the one with the fewest ties leaves the most.
    spared = [max(ties) - each for each in ties]
    head_values = _values(scores, spared, range(half))
    tail_values = _values(scores, spared, range(half, len(scores)))
    tails, having = _tails(len(scores) - half)

    # By the head's mask, the value of each tail with its links to that head.
    beside = [_pack([tail_values[mask] for mask in tails])]
    for row in scores[:half]:
        across = _OWN * sum(map(mul, row[half:], having))
        beside += [values + across for values in beside]

    starts = [bisect_left(tails, size, key=int.bit_count) for size in range(count + 2)]
    most, winner = -1, 0
    for head, values in enumerate(beside):
        size = count - head.bit_count()
        if size < 0 or starts[size] == len(tails):
            continue
        fitting = _unpack(values >> 64 * starts[size], starts[size + 1] - starts[size])
        best = max(fitting)
        if (value := best + head_values[head]) >= most:
            mask = head | tails[starts[size] + fitting.index(best)] << half
            differing = mask ^ winner
            if value > most or mask & differing & -differing:  # The lowest that only one has.
                most, winner = value, mask
    return [device for device in range(len(scores)) if winner >> device & 1]


def _values(scores: list[list[int]], spared: list[int], devices: range) -> list[int]:
    """The value of each set of these devices, by its mask."""
    values = [0]
    for device in devices:
        gains = [spared[device]]
        for other in range(devices.start, device):
            link = _OWN * scores[device][other]
            gains += [gain + link for gain in gains]
        values += list(map(add, values, gains))
    return values


@cache
def _tails(devices: int) -> tuple[list[int], list[int]]:
    """Their masks, by size and then index. And for each device, a 1 in each tail that has it."""
    sets = (each for size in range(devices + 1) for each in combinations(range(devices), size))
    masks = [sum(1 << device for device in each) for each in sets]
    return masks, [_pack([mask >> device & 1 for mask in masks]) for device in range(devices)]


def _pack(values: list[int]) -> int:
    return int.from_bytes(struct.pack(f"<{len(values)}Q", *values), "little")


def _unpack(packed: int, count: int) -> tuple[int, ...]:
    lowest = packed & (1 << 64 * count) - 1
    return struct.unpack(f"<{count}Q", lowest.to_bytes(8 * count, "little"))
