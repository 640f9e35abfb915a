"""Logs and references: every spelling of a file gives the numbers that were written into it."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import savemat

from tinydpc.errors import InputError
from tinydpc.logs import read_log, read_reference, tables

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the measured logs are not distributed")
quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)

PERIOD = 0.01
NAN = np.nan
ROWS = [[0.5, 1.25], [-0.75, 2.0], [1.5, 3.5]]


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")

    def write(content):
        path = folder / "log.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def read(path, **columns):
    return read_log(path, ("y", "u"), PERIOD, columns)


def timed(stamps, title="time (s)", **options):
    """A log whose u is the number of each sample."""
    k = np.arange(len(stamps))
    data = {title: stamps, "y": np.cos(k), "u": k}
    return read_log(data, ("y", "u"), PERIOD, any_period=True, **options)


def ramp(count):
    """Lines "k,2k", so that a row's value says which sample it is."""
    return [f"{k}.0,{2 * k}.0" for k in range(count)]


SPELLINGS = {
    "plain": "y,u\n0.5,1.25\n-0.75,2\n1.5,3.5\n",
    "no header": "0.5 1.25\n-0.75 2\n1.5 3.5",
    "swapped, with units": "U [V], Y (rad)\n1.25, 0.5\n2, -0.75\n3.5, 1.5\n",
    "spaces and units": "u (V)  y (rad)\n1.25  0.5\n2  -0.75\n3.5  1.5\n",
    "spreadsheet": "\ufeffy;u;\r\n0,5;1,25;\r\n;;\r\n\N{MINUS SIGN}0,75;2;\r\n1,5;3,5;\r\n",
    "quoted decimal commas": '"y","u"\n"0,5","1,25"\n"-0,75","2"\n"1,5","3,5"\n',
    "comma and tab": "y,\tu\r0.5,\t1.25\r-0.75,\t2\r1.5,\t3.5\r",
    "numpy": "# u y\n1.25e0 5e-1\n2e0 -7.5e-1\n3.5e0 1.5e0\n",
    "banner": "\0\0Rig v2, ready\nRun,3\n\nu,y\n1.25,0.5\n2,-0.75\n3.5,1.5\n",
    "earlier run": "9,9\n8,8\nReset\nu,y\n1.25,0.5\n2,-0.75\n3.5,1.5\n",
    "repeated header": "y,u\n0.5,1.25\ny,u\n-0.75,2\n# a remark\n1.5,3.5\n",
    "cut-off number": "y,u\n0.5,1.25\n-0.75,2.00\n1.5,3.50\n1.5,3.",
    "cut-off line": "y,u\n0.5,1.25\n-0.75,2\n1.5,3.5\n1.",
    "monitor": "10:00:00.120 -> 0.5,1.25\n10:00:00.120 -> -0.75,2\n10:00:00.153 -> 1.5,3.5\n",
    "row of units": "t,y,u\nms,rad,V\n0,0.5,1.25\n10,-0.75,2\n20,1.5,3.5\n",
    "micros": "time_us,y,u,note\n7,0.5,1.25,a\n10020,-0.75,2\n19990,1.5,3.5,b\n",
    "clock": "Time,y,u\n9:59:59.99,0.5,1.25\n10:00:00,-0.75,2\n10:00:00.01,1.5,3.5\n",
    "dates": "timestamp,y,u\n"
    + "".join(f"2024-01-31 08:00:00.0{k},{y},{u}\n" for k, (y, u) in enumerate(ROWS)),
    "T is a temperature": "T (degC),y,u\n20,0.5,1.25\n21,-0.75,2\n20,1.5,3.5\n",
    "NaN elsewhere": "y,u,spare\n0.5,1.25,nan\n-0.75,2,1\n1.5,3.5,1\n",
    **{code: "y,u\n0.5,1.25\n-0.75,2\n1.5,3.5\n".encode(code) for code in ("utf-16", "utf-16-le")},
    "a message under the header": "time,y,u\nReady\n0,0.5,1.25\n0.01,-0.75,2\n0.02,1.5,3.5\n",
    "title": "Step test of y, run 3\n\nY\tU\n0,5\t1,25\n\t\n-0,75\t2\n1,5\t3,5\n",
    "header with its own delimiter": "u y\n1.25,0.5\n2,-0.75\n3.5,1.5\n",
    "German dates": "Zeit;y;u\n"
    + "".join(f"31.01.2024 08:00:00,0{k};{y};{u}\n" for k, (y, u) in enumerate(ROWS)),
    "another encoding in a unit": b"y (\xb0),u\n0.5,1.25\n-0.75,2\n1.5,3.5\n",
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_values(write, name):
    assert_array_equal(read(write(SPELLINGS[name])).values, ROWS)


@quick
@given(
    rows=st.lists(st.tuples(*[st.integers(-99999, 99999)] * 2), min_size=2, max_size=9),
    marks=st.sampled_from([(",", "."), (", ", "."), (";", ","), ("\t", ","), ("  ", ",")]),
    header=st.booleans(),
    quote=st.sampled_from(["", '"']),
    end=st.sampled_from(["\n", "\r\n", "\n\n"]),
)
def test_what_is_written_is_read_back(write, rows, marks, header, quote, end):
    delimiter, decimal = marks
    values = np.array(rows) / 100
    cells = [[f"{value:.2f}".replace(".", decimal) for value in row] for row in values]
    lines = [[quote + cell + quote for cell in row] for row in [["Y", "U"]] * header + cells]
    text = "".join(delimiter.join(line) + end for line in lines)
    assert_array_equal(read(write(text)).values, values)


@quick
@given(st.lists(st.text('ytur012.,;e-"#( \t\0', max_size=9), max_size=8), st.booleans())
def test_any_text_is_read_or_refused_with_a_message(write, lines, header):
    path = write("\n".join(["t,y,u", "0,1,2"] * header + lines))
    for reader in (lambda: read(path).values, lambda: read_reference(path, ["y"], PERIOD)):
        try:
            assert np.isfinite(reader()[[0, -1]]).all()
        except InputError as error:
            assert path.name in str(error)


def test_columns_are_chosen_by_name_or_position_and_converted(write):
    path = write("Temperature 1 (degC),Heater,TC-1\n20,500,1\n21,1500,2\n")
    log = read(path, y="temperature 1 + 273.15", u="2 * 1e-3")
    assert_allclose(log.values, [[293.15, 0.5], [294.15, 1.5]])
    assert_allclose(read(path, y="TC-1", u="Heater * -2 - 1").values, [[1, -1001], [2, -3001]])


def test_thousands_are_read_where_the_file_shows_both_marks(write):
    log = read(write("y;u\n1.000,5;2.000\n999,5;900\n"))
    assert_array_equal(log.values, [[1000.5, 2000], [999.5, 900]])


@pytest.mark.parametrize("damage", ["5.0", "5.0,1x", "5.0,1,0.0", "\ufffd?", "#DIV/0!,10.0"])
def test_a_damaged_line_keeps_its_place_in_time(write, damage):
    lines = ramp(12)
    lines[5] = damage
    log = read(write("\n".join(["y,u", *lines])))
    assert_array_equal(log.values[:, 0], [0, 1, 2, 3, 4, NAN, 6, 7, 8, 9, 10, 11])
    assert "1 (line 7)" in log.notes[-1]


def test_lines_that_ran_together_count_as_two_samples(write):
    text = "\n".join(ramp(9)).replace("10.0\n", "10.0")
    assert_array_equal(read(write(text)).values[:, 0], [0, 1, 2, 3, 4, NAN, NAN, 7, 8])


@quick
@given(seed=st.integers(0, 999), lost=st.sets(st.integers(1, 98), max_size=8))
def test_jitter_goes_onto_the_grid_and_gaps_stay_gaps(write, seed, lost):
    time = 7 + PERIOD * (np.arange(100) + np.random.default_rng(seed).uniform(-0.3, 0.3, 100))
    lines = [f"{time[k]},{line}" for k, line in enumerate(ramp(100)) if k not in lost]
    log = read(write("\n".join(["time,y,u", *lines])))
    assert_array_equal(log.values[:, 0], [NAN if k in lost else k for k in range(100)])
    assert any(f"{len(lost)} sample(s) missing" in note for note in log.notes) == bool(lost)


def test_a_slow_clock_leaves_no_gaps(write):
    lines = [f"{k * 0.0101},{line}" for k, line in enumerate(ramp(301))]
    y = read(write("\n".join(["time,y,u", *lines]))).values[:, 0]
    assert_allclose(y, np.arange(304) / 1.01, atol=1)


def test_a_damaged_time_stamp_costs_one_sample(write):
    lines = [f"{4 if k == 4 else k / 100},{line}" for k, line in enumerate(ramp(8))]
    log = read(write("\n".join(["time,y,u", *lines])))
    assert_array_equal(log.values[:, 0], [0, 1, 2, 3, NAN, 5, 6, 7])


def test_time_with_no_unit_is_taken_for_milliseconds_aloud(write):
    log = read(write("time,y,u\n0,1,2\n10,3,4\n20,5,6\n"))
    assert len(log.values) == 3
    assert "milliseconds" in log.notes[0]


def test_seconds_need_a_note_only_if_they_do_not_agree_with_the_period():
    assert timed(np.arange(50) * PERIOD, "time").notes == ()
    assert "read in seconds" in timed(np.arange(50) * 3 * PERIOD, "time").notes[0]


def test_the_time_column_can_be_ignored(write):
    assert len(read(write("t,y,u\n5,1,2\n3,3,4\n"), time="none").values) == 2


@pytest.mark.parametrize("text", ["{}Done\n", "Run 3\n{}Done in 5 s\n", "y,u\n{}Done"])
def test_a_log_of_integers_opens_between_messages(write, text):
    log = read(write(text.format("512,100\n513,200\n514,300\n515,400\n")))
    assert_array_equal(log.values, [[512, 100], [513, 200], [514, 300], [515, 400]])


def test_a_pulse_of_one_sample_is_kept():
    data = np.column_stack([np.sin(np.arange(200) / 20)] * 2)
    data[100] = 50
    assert_array_equal(read(data).values, data)


def test_nan_and_empty_cells_are_missing_values(write):
    log = read(write("y,u\n1,2\nNaN,3\n4,\n5,6\n7,8\n"))
    assert_array_equal(log.values, [[1, 2], [NAN, 3], [4, NAN], [5, 6], [7, 8]])


@pytest.mark.parametrize(
    ("title", "step", "period"),
    [
        ("time", 0.02, 0.02),
        ("sec", 0.02, 0.02),
        ("Zeit (s)", 0.001, 0.001),
        ("zeit_ms", 25, 0.025),
        ("time (hr)", 0.5, 1800),
        ("micros", 10001, PERIOD),
    ],
)
def test_the_time_column_decides_the_period(title, step, period):
    log = timed(3 + step * np.arange(50), title)
    assert log.period == period
    assert_array_equal(log.values[:, 1], np.arange(50))


@quick
@given(
    seed=st.integers(0, 999),
    period=st.sampled_from([0.002, 0.007, PERIOD, 0.02, 0.04]),
    kind=st.sampled_from(["jitter", "batches", "stall"]),
)
def test_stamps_that_come_late_lose_no_sample(seed, period, kind):
    rng, time = np.random.default_rng(seed), period * np.arange(800)
    stamps = {
        "jitter": time + period * rng.uniform(0, 0.8, 800),
        "batches": 0.016 * np.ceil(time / 0.016 + rng.uniform()),
        "stall": np.maximum(time, (time > time[300]) * (time[307] + time / 1000)),
    }
    log = timed(stamps[kind])
    assert log.period == pytest.approx(period, rel=0 if period == PERIOD else 1e-3)
    assert_array_equal(log.values[:, 1], np.arange(800))


@quick
@given(st.lists(st.sampled_from([0, 0.01, 0.02, 0.004, 1, -1, 1e5, 1e30]), min_size=1, max_size=30))
def test_any_stamps_give_samples_in_order_or_a_message(steps):
    try:
        log = timed(np.cumsum(steps))
    except InputError:
        return
    u = log.values[:, 1]
    assert log.period > 0 and np.isfinite(u[[0, -1]]).all() and all(np.diff(u[u >= 0]) > 0)


def test_a_pause_in_a_slower_log_stays_a_gap():
    log = timed(0.025 * np.r_[0:40, 47:90])
    assert log.period == 0.025
    assert np.flatnonzero(np.isnan(log.values[:, 0])).tolist() == list(range(40, 47))


def test_a_change_of_rate_is_refused():
    with pytest.raises(InputError, match="rate of sampling changes"):
        timed(np.cumsum([0.02] * 200 + [0.026] * 300))


@pytest.mark.parametrize(
    ("title", "step", "wrap"),
    [("micros", 10000, 2**32), ("millis", 10, 2**32), ("ms", 10, 2**16), ("time", 0.01, 86400)],
)
def test_a_clock_that_runs_over_goes_on(title, step, wrap):
    log = timed((wrap + step * np.arange(-20.5, 29)) % wrap, title)
    assert log.period == PERIOD
    assert_array_equal(log.values[:, 1], np.arange(50))


def test_a_sample_counter_is_named_and_the_period_said_to_be_assumed():
    log = timed(np.arange(50), "k")
    assert log.period == PERIOD
    assert "k (column 1)" in log.notes[0] and "assumed to be 0.01 s" in log.notes[1]


@pytest.mark.parametrize(("rows", "y"), [("3:", [2, 3, 4]), (":2", [0, 1]), ("2:4", [1, 2, 3])])
def test_rows_are_samples_counted_from_one(write, rows, y):
    path = write("\n\n".join(["A title", "y,u", *ramp(5)]))
    assert read_log(path, ("y", "u"), PERIOD, rows=rows).values[:, 0].tolist() == y


def test_rows_can_leave_out_a_second_record():
    assert timed(np.r_[0:9, 0:9] / 50, rows="10:").values[:, 1].tolist() == list(range(9, 18))


@pytest.mark.parametrize("rows", ["3", "0:", "4:2", "-1:", "1:6", "a:b", "1:4:2"])
def test_rows_that_cannot_be_taken_are_refused(rows):
    with pytest.raises(InputError, match="FIRST:LAST, within 1:5"):
        timed(np.arange(5) / 100, rows=rows)


def test_arrays_are_read_in_order_or_as_the_columns_say_and_left_unchanged():
    data = np.array(ROWS)
    assert_array_equal(read(data).values, ROWS)
    assert_array_equal(read(data, y="2", u="1 * 2").values, data[:, ::-1] * [1, 2])
    assert_array_equal(data, ROWS)
    for wrong in (np.arange(5), {"y": [1, 2, 3], "u": [1, 2]}, [["a", "b"]]):
        with pytest.raises(InputError, match="2-D array, or named vectors of one length"):
            read(wrong)


RUN = "time,r,y,u,status\n0,0.5,0.1,1,0\n0.01,,,,\n0.02,0.8,0.2,2,0\n0.03,0.8,0.3,3,0\n"


def test_a_run_is_a_log_with_gaps_and_also_a_reference(write):
    assert_array_equal(read(write(RUN)).values, [[0.1, 1], [NAN, NAN], [0.2, 2], [0.3, 3]])
    assert_array_equal(read_reference(write(RUN), ["y"], PERIOD).T, [[0.5, 0.5, 0.8, 0.8]])


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        ("Zeit,y,u\n0,1,2\n.02,1,2\n.04,1,2\n", {}, r"Zeit \(column 1\) rises by 0\.02 a row"),
        ("time,y,u\n0,1,2\n20,1,2\n40,1,2\n", {}, "rises by 20 a row, in no known unit"),
        ("time (ticks),y,u\n0,1,2\n.1,1,2\n.2,1,2\n", {}, "no known unit"),
        ("time (s),y,u\n1,1,2\n1,3,4\n1,5,6\n", {}, "time stands still"),
        ("Fecha,y,u\n" + "01/02/2024 08:00:00,1,2\n" * 5, {}, "line 2 .* dates as in 2024-01-31"),
        ("time,y,u\n" + "1 Feb 2024 08:00:00,1,2\n" * 5, {}, "dates as in 2024-01-31"),
        ("yref,u\n1,2\n3,4\n", {}, 'no column "y"'),
        ("t,y,u\n0,1,2\n0.02,1,2\n0.04,1,2\n", {}, r"every 0\.02 s.* period is 0\.01 s"),
        ("t,y,u\n" + "".join(f"{k * 0.0105},1,2\n" for k in range(50)), {}, r"every 0\.0105 s"),
        ("t,y,u\n0,1,2\n.01,1,2\n.02,1,2\n0,1,2\n.01,1,2\n", {}, "line 5 .*time goes back"),
        ("t,y,u\n0,1,2\n.01,1,2\n.02,1,2\n1e9,1,2\n", {}, "limit of 1,000,000 samples"),
        ("1,2,3\n4,5,6\n", {}, "columns are: column 1, column 2, column 3"),
        ("angle,volts\n1,2\n3,4\n", {}, 'no column "y". The columns are: angle .*, volts'),
        ("y,y,u\n1,2,3\n4,5,6\n", {}, r"y \(column 1\) or y \(column 2\)"),
        ("y,u\n0,5,1,5\n0,6,1,6\n", {}, "2 names for 4 columns"),
        ("y\tu\n1,234\t5\n2,345\t6\n", {}, "1,234 may mark decimals or thousands"),
        ("y;u\n0,5;1.250\n0,6;1.250\n", {}, "1.250 may mark decimals or thousands"),
        ("y,u\n" + "1,2\n" * 9 + "(1),2\n" * 4, {}, "line 11 .* 4 of 13 lines"),
        ("y,u\n1,2\n3,4\n", {"y": "2"}, "column of its own"),
        ("y,u\n1,2\n3,4\n", {"y": "y * pi"}, "FACTOR"),
        ("y,u\n1,2\n3,4\n", {"y": "y / 60"}, "FACTOR"),
        ("y,u\n1,2\n3,4\n", {"z": "1"}, '"z" is not a signal'),
        ("y,u\n1,2\n", {}, "fewer than two"),
        ("", {}, "no table of numbers"),
    ],
)
def test_an_unusable_log_is_refused_with_its_cause(write, content, columns, message):
    with pytest.raises(InputError, match=message):
        read(write(content), **columns)


def test_missing_and_oversized_files_are_refused(tmp_path):
    path = tmp_path / "log.csv"
    with pytest.raises(InputError, match="No such file"):
        read(path)
    with path.open("wb") as file:
        file.truncate(tables.MAX_BYTES + 1)
    with pytest.raises(InputError, match="limit of 50 MB"):
        read(path)


@pytest.mark.parametrize(
    "names", [("y", "u"), ("yrad", "u", "y", "yradde"), ("yradval", "uval", "yval", "uvalde")]
)
def test_matlab_variables_are_found_by_their_prefix(tmp_path, names):
    others = {name: np.zeros(3) for name in names[2:]}
    y, u = np.transpose(ROWS)
    savemat(tmp_path / "a.mat", {names[0]: y, names[1]: u[:, None], "Ts": 0.01, **others})
    log = read_log(tmp_path / "a.mat", ("y", "u"), PERIOD, prefer={"y": "yrad"})
    assert_array_equal(log.values, ROWS)


def test_a_matlab_variable_in_two_units_is_the_user_s_choice(tmp_path):
    savemat(tmp_path / "a.mat", {"y": [90, 180], "yrad": [np.pi / 2, np.pi], "u": [5, 6]})
    with pytest.raises(InputError, match=r"could be y \(column 1\) or yrad"):
        read(tmp_path / "a.mat")
    assert_array_equal(read(tmp_path / "a.mat", y="y").values, [[90, 5], [180, 6]])


def test_a_matlab_setpoint_is_never_the_output(tmp_path):
    savemat(tmp_path / "a.mat", {"yref": [1, 2], "u": [5, 6]})
    with pytest.raises(InputError, match='no column "y"'):
        read(tmp_path / "a.mat")
    savemat(tmp_path / "a.mat", {"yref": [1, 2], "ymeas": [3, 4], "u": [5, 6]})
    assert_array_equal(read(tmp_path / "a.mat").values, [[3, 5], [4, 6]])


def test_ambiguous_and_damaged_matlab_files_are_refused(tmp_path):
    path = tmp_path / "a.mat"
    savemat(path, {"yest": [1, 2], "yval": [3, 4], "u": [5, 6]})
    with pytest.raises(InputError, match="yest .* or yval"):
        read(path)
    assert_array_equal(read(path, y="yval").values, [[3, 5], [4, 6]])
    path.write_bytes(path.read_bytes()[:150])
    with pytest.raises(InputError, match="save -v7"):
        read(path)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0.5\n0.8\n1", [0.5, 0.8, 1]),
        ("Setpoint\n0,5\n0,8\n1,5\n", [0.5, 0.8, 1.5]),
        ("time,y\n0,0.5\n0.02,0.8\n0.05,1\n", [0.5, 0.5, 0.8, 0.8, 0.8, 1]),
        ("sec,r\n0,1\n0.03,2\n", [1, 1, 1, 2]),
        ("Zeit (ms);r\n0;1\n20;2\n", [1, 1, 2]),
        ("time,r\n23:59:59.99,1\n00:00:00.01,2\n", [1, 1, 2]),
        (",r\n0,5\n1,6\n2,7\n", [5, 6, 7]),
        ("t (ms);r\n0;1\n20;1\n20;2\n30;2\n", [1, 1, 2, 2]),
        ("r\n" + "0.1\n0.11\n" * 9 + "9\n0.1\n0.1\n", [0.1, 0.11] * 9 + [9, 0.1, 0.1]),
    ],
)
def test_a_reference_holds_each_row_until_the_next(write, text, expected):
    assert_array_equal(read_reference(write(text), ["y"], PERIOD).T, [expected])


def test_a_reference_for_two_outputs_prefers_the_reference_columns(write):
    path = write("time,r_b,r_a,a,b,u,status\n0,1,2,9,9,9,0\n0.01,3,4,9,9,9,0\n")
    assert_array_equal(read_reference(path, ["a", "b"], PERIOD), [[2, 1], [4, 3]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("r\n0.5\n0.x\n0.8\n", 'line 3 "0.x"'),
        ("r\n0.5\n12:00:00\n0.8\n", "line 3"),
        ("r\nn/a\n0.5\n0.8\n", "line 2"),
        ('r\n0.5\n""\n0.8\n', "line 3"),
        ("time,r\n0,1\n1,\n2,1\n", "line 3"),
        ("time,r\n0,1\n2,2\n1,3\n", "line 4 .*time goes back"),
        ("time,r\n0,1\n1e7,2\n", "limit of 1,000,000 samples"),
        ("0,0.5\n5,0.8\n", 'write "time" and "r"'),
        ("Zeit,r\n0,1\n5,2\n10,2\n", r"Zeit \(column 1\) may be a time"),
        ("Zeit,r\n0,1\n1,2\n2,2\n", r"Zeit \(column 1\) may be a time"),
        ("sec,r\n0,1\n5,2\n3,2\n", r"sec \(column 1\) may be a time"),
        ("time (ticks),r\n0,1\n5,2\n", "unit of time .* is unknown"),
    ],
)
def test_an_unusable_reference_is_refused_with_its_cause(write, text, message):
    with pytest.raises(InputError, match=message):
        read_reference(write(text), ["y"], PERIOD)


@needs_data
@pytest.mark.parametrize(
    ("name", "period", "columns", "count", "first"),
    [
        ("aeroshield/ident_data.txt", 0.01, {}, 5001, [0, 0.77618]),
        ("aeroshield/val_data.txt", 0.01, {}, 5001, [0, 1.27132]),
        ("aeroshield/LQ_mega.txt", 0.01, {}, 4801, [0, 0.282]),
        ("aeroshield/EMPC_due.txt", 0.01, {}, 4001, [0, 0.038]),
        ("other/floatshield_aprbs.txt", 0.025, {}, 4800, [119.3, 39.09]),
        ("other/tclab.txt", 1, {"y": "Temperature 2", "u": "Heater 1"}, 599, [19.93, 0]),
        ("other/cascaded_tanks.csv", 4, {"y": "yVal", "u": "uVal"}, 1024, [4.9728, 0.97619]),
    ],
)
def test_measured_logs_load_whole(name, period, columns, count, first):
    values = read_log(DATA / name, ("y", "u"), period, columns).values
    assert values.shape == (count, 2)
    assert_allclose(values[0], first)
    assert np.isfinite(values).all()


@needs_data
@pytest.mark.parametrize("name", ["Identification_Data.mat", "Validation_Data.mat"])
def test_measured_matlab_logs_load_in_radians(name):
    log = read_log(DATA / "aeroshield" / name, ("y", "u"), PERIOD, prefer={"y": "yrad"})
    assert 1 < log.values[:, 0].max() < np.pi / 2
