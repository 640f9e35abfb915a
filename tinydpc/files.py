"""Writing results so that neither a failure nor a later run loses anything.

OUT has a ledger with the hash and name of every file written into it, which tells ours from the
user's. This module needs only the standard library, so that `make clean` installs nothing.
"""

import hashlib
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

LEDGER, HISTORY, RECORDINGS = ".tinydpc", "history", "recordings"
COSTLY = ("model.json", "policy.json")  # these take minutes or a rig to make
RESULTS = (*COSTLY, "verification.json", "fit.png", "training.png", "verification.png")


def claim(out: Path) -> None:
    """Give OUT a ledger, and fail now rather than after the work if it cannot be written."""
    out.mkdir(parents=True, exist_ok=True)
    (out / LEDGER).touch()
    tempfile.TemporaryFile(dir=out).close()


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def written(folder: Path) -> set[tuple[str, Path]]:
    """The hash and the absolute path of each file ever written into the OUT that holds `folder`."""
    if not (out := _out(folder)):
        return set()
    return {(row[:16], out / row[17:]) for row in (out / LEDGER).read_text("utf-8").splitlines()}


def is_ours(path: Path) -> bool:
    """Whether the file is just as tinydpc wrote it."""
    hashes = {code for code, name in written(path.parent) if name == path.resolve()}
    return bool(hashes) and path.is_file() and digest(path.read_bytes()) in hashes


def write_atomically(path: Path, content: str | bytes) -> None:
    write_together({path: content})


def write_together(contents: Mapping[Path, str | bytes]) -> None:
    """Replace all of these files of one folder or, if one cannot be written, none.

    Within an OUT, a model, a policy or a file that is not ours first goes into its history.
    """
    new = {path: it.encode() if isinstance(it, str) else it for path, it in contents.items()}
    new = {path: it for path, it in new.items() if not path.exists() or path.read_bytes() != it}
    folder = next(iter(contents)).parent.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    if out := _out(folder):
        keep([path for path in new if path.name in COSTLY or not is_ours(path)], out)
        with (out / LEDGER).open("a", encoding="utf-8") as ledger:
            for path, data in new.items():
                print(digest(data), folder.relative_to(out) / path.name, file=ledger)
    drafts = {path: path.with_name(f".{path.name}.{os.getpid()}") for path in new}
    try:
        for path, draft in drafts.items():
            draft.write_bytes(new[path])
        for path, draft in drafts.items():
            draft.replace(path)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def copy(folder: Path, names: Iterable[str], target: Path) -> None:
    """Copy those of the named files that the folder has."""
    present = [name for name in names if (folder / name).exists()]
    write_together({target / name: (folder / name).read_bytes() for name in present})


def next_number(folder: Path) -> str:
    """One more than the highest number that ends a name in the folder."""
    taken = [path.stem.rpartition("-")[2] for path in folder.glob("*")]
    return f"{max((int(n) for n in taken if n.isdecimal()), default=0) + 1:04}"


def keep(paths: Sequence[Path], out: Path) -> None:
    """Copy files of one folder into OUT's history, unless it has them. RESULTS go as a set."""

    def is_new(path: Path) -> bool:
        copies = (kept.read_bytes() for kept in out.glob(f"{HISTORY}/*/{path.name}"))
        return path.exists() and path.read_bytes() not in copies

    # A policy is of no use without its model, so it is kept before that is replaced.
    bereft = [path.with_name("policy.json") for path in paths if path.name == "model.json"]
    if names := {path.name for path in (*paths, *bereft) if is_new(path)}:
        folder = out / HISTORY / next_number(out / HISTORY)
        copy(paths[0].parent, names if names.isdisjoint(RESULTS) else {*names, *RESULTS}, folder)
        print(f"Kept in {folder}: the earlier {', '.join(sorted(names))}")


def clean(folder: str) -> None:
    """Delete what we wrote into OUT, apart from its recordings and its history."""
    out = Path(folder).resolve()
    ours = {path for _, path in written(out) if path.is_relative_to(out) and is_ours(path)}
    ours = {p for p in ours if p.parent.name != RECORDINGS and p.parent.parent.name != HISTORY}
    for path in sorted(path for path in ours if path.name in COSTLY):
        keep([path], out)
    for path in ours:
        path.unlink()


def _out(folder: Path) -> Path | None:
    folder = folder.resolve()
    return next((f for f in (folder, *folder.parents) if (f / LEDGER).is_file()), None)
