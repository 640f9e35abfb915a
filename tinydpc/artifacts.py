"""model.json, policy.json and verification.json, and the hashes that tie each to its inputs."""

import hashlib
import json
from dataclasses import MISSING, Field, fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tinydpc import userplant
from tinydpc.controller import Controller
from tinydpc.errors import InputError
from tinydpc.files import write_atomically
from tinydpc.problem import Problem

FORMAT_VERSION = 1
MADE_BY = {"model.json": "identify", "policy.json": "train", "verification.json": "verify"}

Document = dict[str, Any]


def save(path: Path, document: Document) -> Document:
    """Write the document, and return it as `load` will."""
    text = json.dumps({"format_version": FORMAT_VERSION, **document}, indent=1, default=_plain)
    write_atomically(path, text + "\n")
    return dict(json.loads(text))


def load(path: Path) -> Document:
    cure = f"run `tinydpc {MADE_BY[path.name]}`"
    try:
        document = dict(json.loads(path.read_bytes()))
        version = int(document["format_version"])
    except FileNotFoundError:
        raise InputError(f"there is no {path} yet; {cure} first") from None
    except (ValueError, TypeError, KeyError):
        raise InputError(f"{path} is damaged; delete it and {cure} again") from None
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has format {version}, which needs a newer tinydpc")
    return document


def previous(path: Path) -> Document:
    """What an earlier run left at `path`; empty if there was none."""
    return load(path) if path.exists() else {}


def controller_of(policy: Document) -> Controller:
    try:
        stored = dict(policy["controller"])
        layers = tuple((np.array(w, float), np.array(b, float)) for w, b in stored.pop("layers"))
        names = {key: tuple(stored.pop(key)) for key in ("outputs", "inputs")}
        arrays = {k: np.array(v, float) for k, v in stored.items() if isinstance(v, list)}
        arrays["features"] = arrays["features"].reshape(-1, arrays["linear"].shape[1])
        return Controller(**stored | arrays | names, layers=layers)
    except (ValueError, TypeError, KeyError, IndexError):
        raise InputError("policy.json is damaged; delete it and run `tinydpc train`") from None


def digest(*parts: Any) -> str:
    """A hash of settings. Those left at their defaults do not count, so new keys stale nothing."""
    text = json.dumps(parts, default=lambda part: _plain(part, defaults=False))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:16]


def plant_digest(p: Problem) -> str:
    """What a fitted model depends on, its logs aside."""
    return digest(
        userplant.source(p.plant) if p.plant else p.linear,
        [p.period, p.discrete, p.substeps, p.linearise_at, p.networks, p.identify, list(p.inputs)],
        {name: state.bounds for name, state in p.states.items()},
        {name: output.state for name, output in p.outputs.items()},
        {name: (entry.value, entry.fixed, entry.bounds) for name, entry in p.parameters.items()},
    )


def trained_from(p: Problem, model: Document) -> dict[str, str]:
    """What a policy depends on, its seed aside."""
    spreads = {name: entry.spread for name, entry in p.parameters.items()}
    recipe = (p.states, p.inputs, p.outputs, spreads, p.controller, p.loss, p.train, p.robustness)
    return {"model": digest(model["parameters"]), "problem": digest(plant_digest(p), *recipe)}


def _plain(value: Any, defaults: bool = True) -> Any:
    if is_dataclass(value):
        kept = (f for f in fields(value) if defaults or getattr(value, f.name) != _default(f))
        return {f.name: getattr(value, f.name) for f in kept}
    return value.tolist()


def _default(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()
