"""Flashing with the real bossac, against a double of the bootloader."""

import os
import shutil

import numpy as np
import pytest
import serial
import virtual_board as board

# isort: split
from bootloader import Bootloader  # needs Unicorn, without which virtual_board skips this file

from tinydpc import device
from tinydpc.errors import InputError, JobError

needs_bossac = pytest.mark.skipif(not shutil.which("bossac"), reason="bossac is not installed")


@pytest.fixture(autouse=True)
def quick_erase(monkeypatch):
    monkeypatch.setattr(device, "ERASE_SECONDS", 0.3)


def fake_bossac(folder, monkeypatch, version, status=0):
    """Put a bossac on PATH that only notes its arguments. Returns the file that they go to."""
    board.image()  # while the compiler can still be found
    script = folder / "bossac"
    script.write_text(
        "#!/bin/sh\n"
        f'[ "$1" = --help ] && echo "(BOSSA) Version {version}" && exit 1\n'
        f'echo "$@" >> "{folder}/calls"; echo "No device found" >&2; exit {status}\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))
    return folder / "calls"


@needs_bossac
def test_the_flashed_bytes_boot_and_close_the_loop():
    with Bootloader() as chip:
        device.flash(board.image(), chip.port)
    assert (chip.touches, chip.gpnvm, chip.was_reset) == (1, 0b010, True)
    assert not chip.left_at_1200
    assert chip.flash.startswith(board.image().read_bytes())

    reference = np.full(100, 0.4)
    recording = board.Bench(binary=bytes(chip.flash)).record(reference)
    assert np.array_equal(recording.u, board.expected_inputs(reference, recording.y))


@needs_bossac
def test_a_bit_that_does_not_stick_is_found_and_written_again():
    with Bootloader(bad_writes=1) as chip:
        device.flash(board.image(), chip.port)
    assert chip.touches == 2
    assert chip.flash.startswith(board.image().read_bytes())


@pytest.mark.parametrize(
    "version, options",
    [
        ("1.6.1-arduino", "--port={name} -U false"),
        ("1.7.0", "--port={name} -U false"),
        ("1.8-48-gb176eee", "--port=/dev/{name} --usb-port=0"),
        ("1.9.1", "--port=/dev/{name} --usb-port=0"),
    ],
)
def test_each_bossac_gets_its_own_spelling(version, options, tmp_path, monkeypatch):
    calls = fake_bossac(tmp_path, monkeypatch, version)
    with Bootloader() as chip:
        device.flash(board.image(), chip.port)
    options = options.format(name=os.path.relpath(chip.port, "/dev"))
    assert calls.read_text() == f"{options} -e -w -v -b {board.image().resolve()} -R\n"


def test_dtr_is_dropped_at_1200_baud_and_the_port_is_not_left_there(tmp_path, monkeypatch):
    fake_bossac(tmp_path, monkeypatch, "1.9.1")
    changes = []
    monkeypatch.setattr(
        serial.Serial, "_update_dtr_state", lambda line: changes.append((line.baudrate, line.dtr))
    )
    with Bootloader() as chip:
        device.flash(board.image(), chip.port)
    assert changes == [(1200, True), (1200, False)] and not chip.left_at_1200


def test_flashing_gives_up_after_three_tries_and_says_what_to_do(tmp_path, monkeypatch):
    calls = fake_bossac(tmp_path, monkeypatch, "1.9.1", status=1)
    with Bootloader() as chip, pytest.raises(JobError, match=r"No device found\n.*Hold ERASE"):
        device.flash(board.image(), chip.port)
    assert len(calls.read_text().splitlines()) == 3


def test_nothing_is_erased_unless_the_image_and_bossac_are_there(tmp_path, monkeypatch):
    image = board.image()
    monkeypatch.setenv("PATH", str(tmp_path))
    with Bootloader() as chip:
        with pytest.raises(InputError, match="does not exist"):
            device.flash(tmp_path / "missing.bin", chip.port)
        with pytest.raises(InputError, match="bossa-cli"):
            device.flash(image, chip.port)
    assert chip.touches == 0


def test_the_smallest_image_has_the_ten_pages_that_bossac_1_6_1_needs():
    assert board.image(None).stat().st_size > 9 * 256
