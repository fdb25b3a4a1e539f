"""Draws docs/gpus.svg from the real `gpus` command, against the mock driver.

Run `python -m tests.picture` as root.
"""

import json
import re
import subprocess
import tempfile
import time
from pathlib import Path

from rich.cells import cell_len
from rich.console import Console
from rich.terminal_theme import DIMMED_MONOKAI
from rich.text import Text

from tests.cli.terminal import on_terminal
from tests.support.activity import MockProcess
from tests.support.driver import GIB, MockGpu, MockSlice, make_driver
from tests.support.site import Site, sh

TARGET = Path(__file__).parents[1] / "docs" / "gpus.svg"
COLUMNS = 124
# The name, the request, and the GiB and percent that the mock reports on each of its GPUs.
JOBS = [
    ("train", {"devices": [0, 1]}, 74, 97),
    ("notebook", {"devices": [2], "share": 0.25}, 9, 0),
    ("embed", {"devices": [2], "share": 0.5}, 31, 52),
    ("serve", {"mig": "3g.40gb"}, 22, 0),
    ("sweep-1", 2, 0, 0),
    ("sweep-2", 2, 0, 0),
]


def stage(site):
    slices = [MockSlice("3g.40gb"), MockSlice("3g.40gb")]
    cards = [MockGpu(nvswitch=18) for _ in range(4)] + [MockGpu(slices=slices)]
    driver = make_driver(site.path / "driver", cards)
    site.settings["nvidia_driver_root"] = str(driver.root)
    site.cli("gpus", "drain", "3", check=True)
    processes = {}
    for name, gpus, memory, load in JOBS:
        spec = sh("exec sleep 600", name=name, resources={"gpus": gpus})
        site.cli("launch", "-d", site.spec_file(spec), check=True)
        status = json.loads(site.cli("inspect", name).stdout)
        for uuid in status["gpus"]:
            process = MockProcess(status["pid"], memory=memory * GIB, utilization=load)
            processes.setdefault(uuid, []).append(process)
            driver.occupy(uuid, processes[uuid])
    driver.occupy(4, processes[slices[0].uuid])


def draw(screen):
    lines = ["# asynccontainer gpus", *screen.splitlines()]
    # The warning about other engines' leases is due to this script's own lease directory.
    text = Text.from_ansi("\n".join(line for line in lines if "asynccontainer:" not in line))
    width = max(map(cell_len, text.plain.splitlines()))
    with open("/dev/null", "w") as nowhere:
        console = Console(record=True, width=width, file=nowhere)
        console.print(text)
    svg = console.export_svg(
        title="Against a mock of the NVIDIA driver", theme=DIMMED_MONOKAI, unique_id="gpus"
    )
    svg = svg.replace("font-family: arial", "font-family: monospace")
    return re.sub(r"@font-face \{.*?\}|<!--.*?-->", "", svg, flags=re.DOTALL)  # Fetch no fonts.


def main():
    with tempfile.TemporaryDirectory() as scratch:
        site = Site(Path(scratch))
        try:
            stage(site)
            while ", idle " not in site.cli("gpus", check=True).stdout:
                time.sleep(1)
            with on_terminal(site, "gpus", columns=COLUMNS) as terminal:
                assert terminal.finish() == 0, terminal.screen
        except subprocess.CalledProcessError as error:
            raise SystemExit(error.stderr) from None
        finally:
            site.close()
    print(screen := terminal.screen.decode())
    TARGET.write_text(draw(screen))


if __name__ == "__main__":
    main()
