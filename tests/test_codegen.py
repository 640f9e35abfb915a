"""The exported folder: its files, and the C in it on the host and on an emulated Cortex-M3."""

import importlib
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from exported import (
    CONTROLLERS,
    STRICT,
    Host,
    assert_same_bits,
    needs,
    overrides,
    readings,
    run_twin,
)

from benchmarks.sample_controllers import sample
from tinydpc import codegen
from tinydpc.errors import InputError, JobError
from tinydpc.export.fixed import BAD_INPUT, quantise

DEFAULT, SMALL = CONTROLLERS["default"], CONTROLLERS["2x2 tanh in kelvin"]
ARM = ["arm-none-eabi-gcc", "-mthumb", "-ffreestanding", "-std=c99"]


def benchmark(name):
    for package in ("unicorn", "capstone", "elftools"):
        pytest.importorskip(package)
    return importlib.import_module(f"benchmarks.{name}")


@needs("cc")
@pytest.mark.parametrize("kernel", codegen.KERNELS)
@pytest.mark.parametrize("name", CONTROLLERS)
def test_host_c_matches_the_twin_bit_for_bit(name, kernel, tmp_path):
    c = CONTROLLERS[name]
    codegen.export(c, tmp_path, kernel=kernel)
    host, rows = Host(c, tmp_path), readings(c, 200)
    for applied in (None, overrides(c, 200)):
        (u, status), (twin_u, twin_status) = host.run(rows, applied), run_twin(c, rows, applied)
        assert_same_bits(u, twin_u)
        assert status == twin_status


@needs("cc")
def test_the_integer_entry_point_is_the_same_step_in_counts(tmp_path):
    codegen.export(DEFAULT, tmp_path)
    header = (tmp_path / "dpc.h").read_text()
    assert "DPC_Y0_EXPONENT (23)" in header  # 1.7 * 2^23 < 2^24
    assert "DPC_U0_EXPONENT (22)" in header
    counts = np.random.default_rng(0).integers(-(2**22), 2**24, (50, 14))
    counts[7, 0], counts[9, 3] = -(2**31), 2**31 - 1
    host, applied = Host(DEFAULT, tmp_path), [[[400_000 * k]] for k in range(50)]
    u_counts, status = host.run(counts, applied, counts=True)
    floats = np.where(counts == -(2**31), np.nan, counts / 2**23)
    u, float_status = host.run(floats, list(np.divide(applied, 2**22)))
    np.testing.assert_array_equal(u_counts / 2**22, u)
    assert status == float_status
    assert status[7] == status[9] == BAD_INPUT


@needs("arm-none-eabi-gcc")
@pytest.mark.parametrize(
    ("name", "kernel", "weights", "level"),
    [
        ("steep", "fast", "flash", "-O2"),
        ("steep", "compact", "ram", "-O2"),
        ("paper sigmoid", "compact", "flash", "-O2"),
        ("long queue", "fast", "flash", "-O2"),
        ("2x2 tanh in kelvin", "fast", "ram", "-Os"),
        ("2x2 tanh in kelvin", "fast", "flash", "-O0"),
    ],
)
def test_cortex_m3_matches_the_twin_bit_for_bit(name, kernel, weights, level, tmp_path):
    c = CONTROLLERS[name]
    codegen.export(c, tmp_path, kernel=kernel, weights=weights)
    rows = readings(c, 40)
    run, (u, status) = benchmark("targets").run_m3(tmp_path, rows, [level]), run_twin(c, rows)
    assert_same_bits(run.u, u)
    assert run.status == status


@needs("arm-none-eabi-gcc")
@pytest.mark.parametrize("kernel", codegen.KERNELS)
@pytest.mark.parametrize("name", ["default", "linear", "paper sigmoid", "long queue", "format 1"])
def test_estimates_are_close_to_the_compiled_code(name, kernel, tmp_path):
    report, targets = (
        codegen.export(CONTROLLERS[name], tmp_path, kernel=kernel),
        benchmark("targets"),
    )
    run = targets.run_m3(tmp_path, targets.stress_readings(tmp_path, 4))
    assert 0.95 < report.cycles / run.cycles < 1.4
    assert 0.95 < report.flash_bytes / run.flash_bytes < 1.4
    assert run.stack_bytes <= report.stack_bytes
    if (name, kernel) == ("default", "fast"):
        assert run.cycles <= 3900
        assert run.flash_bytes <= 9000
        assert run.ram_bytes + run.stack_bytes <= 512
    if name == "long queue":  # two rows read all 500 past inputs
        assert run.cycles <= 25_000
        assert run.flash_bytes <= 8000


@needs("arm-none-eabi-gcc")
@pytest.mark.parametrize(("index", "limit"), list(enumerate([2900, 3700, 5300, 3400])))
def test_the_papers_networks_meet_their_cycle_limits(index, limit, tmp_path):
    kernels = benchmark("kernels")
    c = kernels.paper_controller(*kernels.NETWORKS[index])
    z = np.random.default_rng(0).uniform(-1, 1, (c.errors, 2))
    assert kernels.network_cycles(c, "fast", z, tmp_path) <= limit


@needs("arm-none-eabi-gcc")
@pytest.mark.parametrize(("kernel", "section"), [("fast", ".ramfunc"), ("compact", ".data")])
def test_weights_in_ram_move_to_a_ram_section(kernel, section, tmp_path):
    def size(weights):
        codegen.export(SMALL, tmp_path, kernel=kernel, weights=weights)
        subprocess.run([*ARM, "-mcpu=cortex-m3", "-O2", "-c", "dpc.c"], cwd=tmp_path, check=True)
        listing = subprocess.check_output(
            ["arm-none-eabi-size", "-A", tmp_path / "dpc.o"], text=True
        )
        return sum(int(row.split()[1]) for row in listing.splitlines() if row.startswith(section))

    assert size("flash") == 0
    assert size("ram") >= 2 * sum(weights.size for weights, _ in SMALL.layers)


@pytest.mark.parametrize("kernel", codegen.KERNELS)
@pytest.mark.parametrize(
    "compiler",
    [
        pytest.param(command, id=name, marks=needs(command[0]))
        for name, command in {
            "c++": ["g++", "-x", "c++", "-std=c++11"],
            "clang": ["clang", "-std=c99"],
            "clang m3": ["clang", "--target=thumbv7m-none-eabi", "-ffreestanding", "-std=c99"],
            "m0": [*ARM, "-mcpu=cortex-m0"],
            "m3": [*ARM, "-mcpu=cortex-m3"],
            "m4": [*ARM, "-mcpu=cortex-m4", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"],
            "avr": ["avr-gcc", "-mmcu=atmega328p", "-std=c99"],
        }.items()
    ],
)
def test_it_compiles_without_a_warning(compiler, kernel, tmp_path):
    for c in (SMALL, CONTROLLERS["linear"]):
        codegen.export(c, tmp_path, kernel=kernel)
        command = [*compiler, "-O2", *STRICT, "-c", "dpc.c"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")


@needs("cc", "g++")
def test_two_controllers_with_hostile_names_share_a_cpp_program(tmp_path):
    first = replace(sample((4,), preview=0), outputs=('*/ #error "x" /*\n',), inputs=("é ??/\\",))
    second = sample(None, preview=0, seed=1)
    codegen.export(first, tmp_path / "a", prefix="pitch")
    codegen.export(second, tmp_path / "b", prefix="yaw", kernel="compact")
    (tmp_path / "main.cpp").write_text("""
        #include <cstdio>
        #include "a/pitch.h"
        #include "b/yaw.h"
        int main() {
            float y = 0.5f, r = 0.75f, u[PITCH_NU + YAW_NU];
            pitch_state a;
            yaw_state b;
            pitch_reset(&a), yaw_reset(&b);
            pitch_step(&a, &y, &r, u), yaw_step(&b, &y, &r, u + 1);
            std::printf("%a %a %lu", u[0], u[1], YAW_HASH);
        }""")
    subprocess.run(
        ["cc", *STRICT, "-std=c99", "-c", "a/pitch.c", "b/yaw.c"], cwd=tmp_path, check=True
    )
    subprocess.run(["g++", *STRICT, "main.cpp", "pitch.o", "yaw.o"], cwd=tmp_path, check=True)
    *u, digest = subprocess.check_output([tmp_path / "a.out"], text=True).split()
    expected = [run_twin(c, np.array([[0.5, 0.75]]))[0].item() for c in (first, second)]
    assert [float.fromhex(value) for value in u] == expected
    assert int(digest) == quantise(second).hash


@pytest.mark.parametrize(
    "option",
    [
        *(
            {"prefix": prefix}
            for prefix in ["", "2x", "a b", "../up", "_x", "x\n", "Dpc", "x" * 20]
        ),
        {"kernel": "quick"},
        {"kernel": "fast", "board": "uno"},
        {"weights": "eeprom"},
        {"board": "mega"},
    ],
)
def test_a_wrong_option_is_refused_before_anything_is_written(option, tmp_path):
    with pytest.raises(InputError):
        codegen.export(SMALL, tmp_path / "c", **option)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("c", "options", "lack"),
    [
        (replace(DEFAULT, period=0.001), {"board": "uno"}, "cycles a step"),
        (sample((24, 24)), {"board": "uno", "weights": "ram"}, "B of RAM"),
        (replace(sample((128, 128)), period=60.0), {"board": "uno"}, "B of flash"),
        (replace(DEFAULT, period=0.0002), {"kernel": "compact"}, "cycles a step"),
    ],
)
def test_what_does_not_fit_is_refused_and_the_last_export_stays(c, options, lack, tmp_path):
    codegen.export(SMALL, tmp_path)
    before = (tmp_path / "dpc.c").read_text()
    with pytest.raises(JobError, match=f"does not fit .* {lack}"):
        codegen.export(c, tmp_path, **options)
    assert (tmp_path / "dpc.c").read_text() == before


def test_auto_takes_the_quickest_kernel_that_fits(tmp_path):
    fast, compact = (codegen.export(DEFAULT, tmp_path, board=board) for board in ("due", "uno"))
    assert (fast.kernel, compact.kernel, fast.hash) == ("fast", "compact", compact.hash)
    assert "Estimated for the Arduino Due" in str(fast)
    assert codegen.export(sample((128, 128)), tmp_path, weights="ram").kernel == "compact"


def test_without_a_board_nothing_is_refused_and_the_report_gives_the_clock(tmp_path):
    report = codegen.export(replace(DEFAULT, period=2.5e-6), tmp_path, board="any")
    assert f"a clock of {400_000 * report.cycles:,} Hz" in str(report)
    assert "DPC_PERIOD_S (2.5e-06)" in (tmp_path / "dpc.h").read_text()
    assert report.hash != quantise(replace(DEFAULT, period=2.4e-6)).hash
    with pytest.raises(JobError, match="does not fit the Arduino Due"):
        codegen.export(replace(DEFAULT, period=2.5e-6), tmp_path, board="due")


def test_the_report_shows_the_error_of_a_network_too_steep_to_round_well(tmp_path):
    assert codegen.export(DEFAULT, tmp_path).sampled_error < 0.002
    report = codegen.export(sample(steepness=10.0), tmp_path)
    assert report.sampled_error > 0.002
    assert f"{100 * report.sampled_error:.3f}% of the input range" in str(report)


def test_exporting_again_changes_nothing(tmp_path):
    def export():
        codegen.export(SMALL, tmp_path)
        return {
            path.name: (path.read_text(), path.stat().st_mtime_ns) for path in tmp_path.iterdir()
        }

    first = export()
    assert set(first) == {"dpc.h", "dpc.c"}
    assert export() == first


def test_only_files_that_an_export_wrote_are_replaced_or_removed(tmp_path):
    (tmp_path / "main.c").write_text("mine")
    codegen.export(SMALL, tmp_path, prefix="old")
    codegen.export(SMALL, tmp_path, prefix="new")
    with pytest.raises(InputError, match="main.c was not written by tinydpc"):
        codegen.export(SMALL, tmp_path, prefix="main")
    assert {path.name for path in tmp_path.iterdir()} == {"main.c", "new.c", "new.h"}
    assert (tmp_path / "main.c").read_text() == "mine"
