"""Writing results so that neither a failure nor a later run loses anything.

OUT has a ledger with the hash and name of every file written into it, which tells ours from the
user's. This module needs only the standard library, so that `make clean` installs nothing.
"""

import hashlib
import os
import tempfile
from collections.abc import Mapping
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
    """Replace all of the files or, if one cannot be written, none. Unchanged ones are left.

    Within an OUT, a model, a policy or a file that is not ours first goes into its history.
    """
    drafts = {}
    try:
        for path, content in contents.items():
            data = content.encode() if isinstance(content, str) else content
            if path.exists() and path.read_bytes() == data:
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            if out := _out(path.parent):
                if path.exists() and (path.name in COSTLY or not is_ours(path)):
                    keep(path, out)
                name = path.parent.resolve().relative_to(out) / path.name
                with (out / LEDGER).open("a", encoding="utf-8") as ledger:
                    print(digest(data), name, file=ledger)
            drafts[path] = path.with_name(f".{path.name}.{os.getpid()}")
            drafts[path].write_bytes(data)
        for path, draft in drafts.items():
            draft.replace(path)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def copy_results(source: Path, target: Path) -> None:
    """Copy a folder's model, policy, verdict and their plots, as far as it has them."""
    present = [source / name for name in RESULTS if (source / name).exists()]
    write_together({target / path.name: path.read_bytes() for path in present})


def next_number(folder: Path) -> str:
    """One more than the highest number that ends a name in the folder."""
    taken = [path.stem.rpartition("-")[2] for path in folder.glob("*")]
    return f"{max((int(n) for n in taken if n.isdecimal()), default=0) + 1:04}"


def keep(path: Path, out: Path) -> None:
    """Copy a file into a new folder of OUT's history. One of the RESULTS takes the others along."""

    def is_new(file: Path) -> bool:
        copies = (copy.read_bytes() for copy in out.glob(f"{HISTORY}/*/{file.name}"))
        return file.exists() and file.read_bytes() not in copies

    # A policy is of no use without its model, so a model that it would lose is kept once more.
    if is_new(path) or (path.name == "model.json" and is_new(path.with_name("policy.json"))):
        folder = out / HISTORY / next_number(out / HISTORY)
        if path.name in RESULTS:
            copy_results(path.parent, folder)
        write_atomically(folder / path.name, path.read_bytes())
        print(f"{path.name} as it was is kept in {folder}")


def clean(folder: str) -> None:
    """Delete what we wrote into OUT, apart from its recordings and its history."""
    out = Path(folder).resolve()
    ours = {path for _, path in written(out) if path.is_relative_to(out) and is_ours(path)}
    ours = {p for p in ours if p.parent.name != RECORDINGS and p.parent.parent.name != HISTORY}
    for path in sorted(path for path in ours if path.name in COSTLY):
        keep(path, out)
    for path in ours:
        path.unlink()


def _out(folder: Path) -> Path | None:
    folder = folder.resolve()
    return next((f for f in (folder, *folder.parents) if (f / LEDGER).is_file()), None)
