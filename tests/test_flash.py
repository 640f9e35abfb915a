"""Flashing with the real bossac, against a double of the bootloader."""

import contextlib
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import serial
import virtual_board as board

# isort: split
from bootloader import Bootloader  # needs Unicorn, without which virtual_board skips this file

from tinydpc import device
from tinydpc.errors import InputError, JobError

needs_bossac = pytest.mark.skipif(not shutil.which("bossac"), reason="bossac is not installed")


@pytest.fixture
def due(monkeypatch):
    """Makes a double that notices what a real Due would: DTR rising, and the host waiting."""

    @contextlib.contextmanager
    def make(**options):
        def set_dtr(line):
            chip.dtr_changes.append((line.baudrate, line.dtr))
            if line.dtr and line.baudrate != 1200:
                chip.raise_dtr()

        def sleep(seconds):
            if seconds == device.ERASE_SECONDS:
                chip.notice_touch()
            else:
                chip.wait(seconds)

        monkeypatch.setattr(serial.Serial, "_update_dtr_state", set_dtr)
        monkeypatch.setattr(device, "time", SimpleNamespace(sleep=sleep))
        with Bootloader(**options) as chip:
            chip.dtr_changes = []
            yield chip

    return make


def fake_bossac(folder, monkeypatch, version, ending="exit 0"):
    """Put a bossac on PATH that only notes its arguments. Returns the file that they go to."""
    board.image(), board.image(None)  # while the compiler can still be found
    script = folder / "bossac"
    script.write_text(
        "#!/bin/sh\n"
        f'[ "$1" = --help ] && echo "(BOSSA) Version {version}" && exit 1\n'
        f'echo "$@" >> "{folder}/calls"; echo "No device found" >&2; {ending}\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))
    return folder / "calls"


@needs_bossac
def test_the_flashed_bytes_boot_and_close_the_loop(due):
    with due() as chip:
        device.flash(board.image(), chip.port)
    assert (chip.touches, chip.gpnvm) == (1, 0b010)
    assert chip.program.report.hash == board.HASH and chip.program.rig.first_on is None
    assert not chip.left_at_1200
    assert chip.flash.startswith(board.image().read_bytes())

    reference = np.full(100, 0.4)
    recording = board.Bench(binary=bytes(chip.flash)).record(reference)
    assert np.array_equal(recording.u, board.expected_inputs(reference, recording.y))


@needs_bossac
def test_a_bit_that_does_not_stick_is_found_and_written_again(due):
    with due(bad_writes=1) as chip:
        device.flash(board.image(), chip.port)
    assert chip.touches == 2
    assert chip.flash.startswith(board.image().read_bytes())


@needs_bossac
def test_a_reset_by_bossac_1_9_loses_the_boot_bit_and_that_is_no_success(due, monkeypatch):
    usual = device._bossac
    if "-R" in usual("port"):
        pytest.skip("this bossac is older than 1.8, and waits for the boot bit")
    monkeypatch.setattr(device, "_bossac", lambda port: [*usual(port), "-R"])
    monkeypatch.setattr(device, "FLASH_ATTEMPTS", 1)
    monkeypatch.setattr(device, "HELLO_PATIENCE", 50)
    with due() as chip, pytest.raises(JobError, match="does not answer"):
        device.flash(board.image(), chip.port)
    assert chip.flash.startswith(board.image().read_bytes()) and chip.gpnvm == 0


def test_a_board_that_answers_with_another_hash_is_not_flashed(due, tmp_path, monkeypatch):
    fake_bossac(tmp_path, monkeypatch, "1.9.1")
    old = board.image(None).read_bytes()
    with due(kept=old) as chip, pytest.raises(JobError, match="3 times.*holds the recording"):
        device.flash(board.image(), chip.port)


def test_a_bossac_that_hangs_is_given_up(due, tmp_path, monkeypatch):
    fake_bossac(tmp_path, monkeypatch, "1.9.1", ending=f"exec {shutil.which('sleep')} 60")
    monkeypatch.setattr(device, "BOSSAC_SECONDS", 0.1)
    with due() as chip, pytest.raises(JobError, match="bossac did not finish"):
        device.flash(board.image(), chip.port)


@pytest.mark.parametrize(
    "version, options",
    [
        ("1.6.1-arduino", "--port={name} -U false -R"),
        ("1.7.0", "--port={name} -U false -R"),
        ("1.8-48-gb176eee", "--port=/dev/{name} --usb-port=0"),
        ("1.9.1", "--port=/dev/{name} --usb-port=0"),
    ],
)
def test_each_bossac_gets_its_own_spelling(version, options, due, tmp_path, monkeypatch):
    calls = fake_bossac(tmp_path, monkeypatch, version)
    with due(kept=board.image().read_bytes()) as chip:
        device.flash(board.image(), chip.port)
    options = options.format(name=os.path.relpath(chip.port, "/dev"))
    assert calls.read_text() == f"{options} -e -w -v -b {board.image().resolve()}\n"


def test_dtr_is_dropped_at_1200_baud_and_the_port_is_not_left_there(due, tmp_path, monkeypatch):
    fake_bossac(tmp_path, monkeypatch, "1.9.1")
    with due(kept=board.image().read_bytes()) as chip:
        device.flash(board.image(), chip.port)
    assert chip.dtr_changes == [(1200, True), (1200, False), (115200, True)]
    assert not chip.left_at_1200


def test_flashing_gives_up_after_three_tries_and_says_what_to_do(due, tmp_path, monkeypatch):
    calls = fake_bossac(tmp_path, monkeypatch, "1.9.1", ending="exit 1")
    with due() as chip, pytest.raises(JobError, match=r"No device found\n.*Hold ERASE"):
        device.flash(board.image(), chip.port)
    assert len(calls.read_text().splitlines()) == 3


def test_nothing_is_erased_unless_the_image_and_bossac_are_there(due, tmp_path, monkeypatch):
    image = board.image()
    monkeypatch.setenv("PATH", str(tmp_path))
    with due() as chip:
        with pytest.raises(InputError, match="does not exist"):
            device.flash(tmp_path / "missing.bin", chip.port)
        with pytest.raises(InputError, match="bossa-cli"):
            device.flash(image, chip.port)
    assert chip.touches == 0


def test_the_smallest_image_has_the_ten_pages_that_bossac_1_6_1_needs():
    assert board.image(None).stat().st_size > 9 * 256
