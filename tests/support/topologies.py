"""Devices with links, for the placement's tests and benchmark."""

from itertools import combinations

from asynccontainer.gpu.devices import Device, Link, Pcie


def random_devices(dice, count):
    def link(_one, _other):
        return Link(nvlinks=dice.choice([0, 0, 0, 1, 2, 18]), pcie=dice.choice(list(Pcie)))

    models = dice.choice([["H100"], ["H100", "H100", "A100", "T4"]])
    return _devices([dice.choice(models) for _ in range(count)], link)


def switched(count):
    """Each reaches every other through NVSwitches."""

    def link(one, other):
        return Link(nvlinks=18, nvswitch=True, pcie=_pcie(one, other, count))

    return _devices(["H100"] * count, link)


def cube_mesh():
    """Two fully linked groups of four, and a link from each GPU to its twin in the other."""

    def link(one, other):
        return Link(nvlinks={1: 1, 2: 1, 3: 2, 4: 2}.get(one ^ other, 0), pcie=_pcie(one, other, 8))

    return _devices(["V100"] * 8, link)


def _pcie(one, other, count):
    if one // 2 == other // 2:
        return Pcie.SWITCH
    return Pcie.HOST_BRIDGE if 2 * one // count == 2 * other // count else Pcie.SYSTEM


def _devices(names, link):
    links = [{} for _ in names]
    for one, other in combinations(range(len(names)), 2):
        links[one][f"GPU-{other}"] = links[other][f"GPU-{one}"] = link(one, other)
    return [
        Device(
            index=at, uuid=f"GPU-{at}", name=name, numa_node=2 * at // len(names), links=links[at]
        )
        for at, name in enumerate(names)
    ]
