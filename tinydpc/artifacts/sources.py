"""The logs behind a model: what model.json says of them, and finding them again.

A `choice` holds the logs to fit as "data", with the options of `identify` that are in `OPTIONS`.
"""

import os
import pickle
from pathlib import Path
from typing import Any

from tinydpc import artifacts, files
from tinydpc.artifacts import Document
from tinydpc.errors import InputError
from tinydpc.logs.tables import MAX_BYTES, Source

OPTIONS: Document = {"validate": None, "columns": {}, "validate_columns": {}, "rows": None}


def name(log: Source) -> str:
    return str(Path(log).resolve()) if isinstance(log, Path | str) else "arrays"


def digest(log: Source) -> str:
    if not isinstance(log, Path | str):
        return files.digest(pickle.dumps(log))
    try:
        with Path(log).open("rb") as stream:  # read no more than `logs` would accept
            return files.digest(stream.read(MAX_BYTES))
    except OSError as error:
        raise InputError(f"cannot read the log {log}: {error.strerror}") from None


def describe(choice: Document, out: Path) -> Document:
    """The entry `logs` of model.json."""
    validate = None if choice["validate"] is None else name(choice["validate"])
    paths = {"data": list(map(name, choice["data"])), "validate": validate}
    return choice | paths | {"hashes": list(map(digest, _every(choice))), "out": str(out.resolve())}


@artifacts.reading(Path("model.json"))
def find(logs: Document, out: Path) -> Document:
    """The choice that `describe` gave `logs` for, with today's paths; empty if a log is gone.

    Each is the project's own file, even if edited, or else an exact copy. What tinydpc has since
    written in its place, such as another run.csv, is not an edit.
    """
    found = []
    for log, code in zip(_every(logs), logs["hashes"], strict=True):
        own = (out / os.path.relpath(out / log, logs.get("out", out))).resolve()
        copies = [own, out.parent / own.name, out / log, *out.glob(f"{files.HISTORY}/*/*.csv")]
        same = (copy for copy in copies if copy.is_file() and digest(copy) == code)
        users = "out" in logs and own.is_file() and not files.is_ours(own)
        found.append(own if users else next(same, None))
    validate = found[-1] if logs["validate"] else None
    paths = {"data": found[: len(logs["data"])], "validate": validate}
    return {} if None in found else {key: logs[key] for key in OPTIONS} | paths


def preserve(choice: Document, out: Path) -> None:
    """Copy into the history each log that a later run would replace, for a later fit to use."""
    for log in (Path(log) for log in _every(choice) if isinstance(log, Path | str)):
        if files.is_ours(log) and log.parent.name != files.RECORDINGS:
            files.keep([log], out)


def simulated(logs: Document, old: Document, out: Path) -> bool:
    """Whether a fitted log is a run of ours with no copy in `recordings`, as a real one has."""
    folders = {out, *(Path(log).parent for log in logs["data"])}
    written = [entry for folder in folders for entry in files.written(folder)]
    runs = {code for code, path in written if path.parent.parent.name != files.HISTORY}
    runs -= {code for code, path in written if path.parent.name == files.RECORDINGS}
    if old.get("simulated") and (old["recorded"] or old["logs"]["hashes"] == logs["hashes"]):
        runs.update(old["logs"]["hashes"])
    return not runs.isdisjoint(logs["hashes"][: len(logs["data"])])


def _every(choice: Document) -> list[Any]:
    return [log for log in (*choice["data"], choice["validate"]) if log is not None]
