"""The two places of a policy: OUT itself, and OUT/candidate until it has passed verification."""

from pathlib import Path
from typing import NamedTuple

from tinydpc import artifacts, files, models
from tinydpc.artifacts import Document
from tinydpc.control.controller import Controller
from tinydpc.errors import InputError
from tinydpc.problem import Problem

CANDIDATE = "candidate"


class Stored(NamedTuple):
    """The results that are current for a problem."""

    problem: Problem
    out: Path
    fitted: Document
    plant: models.Model  # as identified; `models.for_control` gives what the controller is for
    home: Path  # the policy's folder
    policy: Document
    controller: Controller
    verdict: Document  # empty unless it is about this very controller and these criteria


def current(p: Problem, fitted: Document, out: Path) -> dict[Path, Document]:
    """The policies for this problem and model, by folder. OUT's comes before the candidate."""
    found = {home: artifacts.previous(home / "policy.json") for home in (out, out / CANDIDATE)}
    return {home: it for home, it in found.items() if it and not artifacts.changed(p, fitted, it)}


def read(p: Problem, out: Path, home: Path | None = None) -> Stored:
    """The results with the policy in `home`, or else with the first that is current."""
    plant, fitted = artifacts.current_model(p, out)
    home = home or next(iter(current(p, fitted, out)), out)
    policy = artifacts.load(path := home / "policy.json")
    if source := artifacts.changed(p, fitted, policy):
        raise InputError(f"{path} is stale: the {source} has changed; run `tinydpc train`")
    c, verdict = artifacts.controller_of(policy), artifacts.previous(home / "verification.json")
    verdict = verdict if verdict.get("subject") == artifacts.subject(p, c, policy) else {}
    return Stored(p, out, fitted, plant, home, policy, c, verdict)


def new_home(out: Path) -> Path:
    """Where a new policy goes: beside one that has passed, or that an earlier release made."""
    policy = artifacts.previous(out / "policy.json")
    passed = policy and artifacts.previous(out / "verification.json").get("passed")
    return out / CANDIDATE if passed or policy.get("migrated") else out


def promote(out: Path) -> None:
    """Move the candidate into OUT."""
    files.copy(out, ["model.json"], out / CANDIDATE)  # a later fit may have had the same result
    files.copy(out / CANDIDATE, files.RESULTS, out)
    for name in files.RESULTS:
        (out / CANDIDATE / name).unlink(missing_ok=True)
