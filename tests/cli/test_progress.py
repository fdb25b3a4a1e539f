"""The bars of a pull, on a real terminal."""

import re

import pytest

from tests.cli.helpers import ask
from tests.cli.terminal import CTRL_C, on_terminal
from tests.support.images import file, layer
from tests.support.relay import held_image


def rendered(screen):
    """The lines that remain, given the only controls that the bars may use."""
    assert screen.rfind(b"\x1b[?25l") <= screen.rfind(b"\x1b[?25h"), "the cursor is hidden"
    lines, row = [""], 0
    pattern = r"\x1b\[(\d+)A|(\x1b\[2K|\x1b\[\?25[hl]|[\r\n])|(.)"
    for up, control, text in re.findall(pattern, screen.decode()):
        assert text.isprintable(), screen
        row += (control == "\n") - int(up or 0)
        assert row >= max(0, len(lines) - 24), "the cursor cannot reach what has scrolled away"
        lines += [""] * (row + 1 - len(lines))
        lines[row] = "" if control == "\x1b[2K" else lines[row] + text
    return [line.rstrip() for line in lines if line]


@pytest.mark.parametrize("command", ["pull", "launch"])
def test_each_layer_has_one_bar_that_fills(site, monkeypatch, command):
    with held_image(site.path, monkeypatch) as relay:
        what = relay.name if command == "pull" else site.spec_file({"image": relay.name})
        with on_terminal(site, command, what, NO_COLOR="1") as terminal:
            terminal.expect(f"{relay.image.layers[1].digest[7:19]}  pulling ━")
            relay.open.set()
            assert terminal.finish() == 0
    heading, *bars, result = rendered(terminal.screen)
    assert heading.startswith(f"asynccontainer: pulling {relay.name}: 2 layers")
    assert [bar.split(" of ")[0] for bar in bars] == [
        f"{each.digest[7:19]}  done    {'━' * 40} 100%" for each in relay.image.layers
    ]
    assert result == (relay.image.id if command == "pull" else "ran")


def test_bars_fit_a_small_terminal(site, monkeypatch):
    many = [layer(file(str(number))) for number in range(30)]
    with (
        held_image(site.path, monkeypatch, *many) as relay,
        on_terminal(site, "pull", relay.name, columns=34, NO_COLOR="1") as terminal,
    ):
        terminal.expect("31 of 32 layers are finished")
        assert f"{relay.image.layers[-1].digest[7:19]}  pulling".encode() in terminal.screen
        relay.open.set()
        assert terminal.finish() == 0
    _, *bars, _ = rendered(terminal.screen)
    assert bars[-1] == "32 of 32 layers are finished"
    assert max(map(len, bars)) <= 34


@pytest.mark.parametrize("command", ["pull", "launch"])
def test_ctrl_c_ends_a_pull(site, monkeypatch, command):
    with held_image(site.path, monkeypatch) as relay:
        what = relay.name if command == "pull" else site.spec_file({"image": relay.name})
        with on_terminal(site, command, what, NO_COLOR="1") as terminal:
            terminal.expect("pulling ━")
            terminal.press(CTRL_C)
            assert terminal.finish() == 130
        assert ask(site, "images") == ask(site, "ps") == []
    assert (command == "launch") == ("stopped before it ran" in rendered(terminal.screen)[-1])


def test_a_dumb_terminal_gets_lines(site, monkeypatch):
    with held_image(site.path, monkeypatch) as relay:
        relay.open.set()
        with on_terminal(site, "pull", relay.name, TERM="dumb") as terminal:
            assert terminal.finish() == 0
    assert b"\x1b" not in terminal.screen
    assert terminal.screen.count(b": done, ") == 2
