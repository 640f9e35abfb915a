"""model.json, policy.json and verification.json, and the hashes that tie each to its inputs."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, Field, fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tinydpc.control.controller import Controller
from tinydpc.errors import InputError
from tinydpc.export import fixed
from tinydpc.files import write_atomically
from tinydpc.logs.tables import MAX_BYTES
from tinydpc.problem import Problem, userplant

FORMAT_VERSION = 1
FILES = {  # the command that writes each, and the entries that later commands rely on
    "model.json": ("identify", {"parameters", "plant", "logs", "recorded"}),
    "policy.json": ("train", {"controller", "trained_from", "seed", "ended"}),
    "verification.json": ("verify", {"subject", "passed", "checks", "report"}),
}

Document = dict[str, Any]


def save(path: Path, document: Document) -> Document:
    """Write the document, and return it as `load` will."""
    text = json.dumps({"format_version": FORMAT_VERSION, **document}, indent=1, default=_plain)
    write_atomically(path, text + "\n")
    return dict(json.loads(text))


def load(path: Path) -> Document:
    command, entries = FILES[path.name]
    try:
        document = dict(json.loads(path.read_bytes()))
        if document["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path} is from a newer tinydpc; upgrade to read it")
        if entries <= document.keys():
            return document
    except FileNotFoundError:
        raise InputError(f"there is no {path} yet; run `tinydpc {command}` first") from None
    except (ValueError, TypeError, KeyError):
        pass
    raise InputError(f"{path} is damaged; delete it and run `tinydpc {command}` again")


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
        stored |= arrays | names
        return Controller(**stored, layers=layers)
    except (ValueError, TypeError, KeyError, IndexError):
        raise InputError("policy.json is damaged; delete it and run `tinydpc train`") from None


def digest(*parts: Any) -> str:
    """A hash of settings. Those left at their defaults do not count, so new keys stale nothing."""
    text = json.dumps(parts, default=lambda part: _plain(part, defaults=False))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def sources(
    data: Sequence[Path | str],
    validate: Path | str | None,
    columns: Mapping[str, str],
    validate_columns: Mapping[str, str],
) -> Document:
    """Which logs a model is fitted to, how they are read, and a hash of each."""
    hashes = []
    for log in filter(None, [*data, validate]):
        try:
            with Path(log).open("rb") as stream:  # read no more than `logs` would accept
                hashes.append(hashlib.sha256(stream.read(MAX_BYTES)).hexdigest()[:16])
        except OSError as error:
            raise InputError(f"cannot read the log {log}: {error.strerror}") from None
    return {
        "data": [str(Path(log).resolve()) for log in data],
        "validate": validate and str(Path(validate).resolve()),
        "columns": dict(columns),
        "validate_columns": dict(validate_columns),
        "hashes": hashes,
    }


def rig_digest(p: Problem) -> str:
    """What else decides the experiments that a virtual port records."""
    return digest({name: entry.rig for name, entry in p.parameters.items()}, p.inputs, p.outputs)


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


def subject(p: Problem, policy: Document) -> str:
    """What a verdict is about: the integer controller, its plant and the criteria."""
    return digest(fixed.quantise(controller_of(policy)).hash, policy["trained_from"], p.verify)


def current_model(p: Problem, out: Path) -> Document:
    model = load(path := out / "model.json")
    if model["plant"] != plant_digest(p):
        raise InputError(f"{path} is stale: it is for another plant; run `tinydpc identify`")
    return model


def current_policy(p: Problem, out: Path) -> Document:
    expected, policy = trained_from(p, current_model(p, out)), load(path := out / "policy.json")
    for source in expected:
        if policy["trained_from"][source] != expected[source]:
            raise InputError(f"{path} is stale: the {source} has changed; run `tinydpc train`")
    return policy


def current_verdict(p: Problem, out: Path, policy: Document) -> Document:
    """The stored verdict; empty unless it is about this very controller and these criteria."""
    verdict = previous(out / "verification.json")
    return verdict if verdict.get("subject") == subject(p, policy) else {}


def _plain(value: Any, defaults: bool = True) -> Any:
    if is_dataclass(value):
        kept = (f for f in fields(value) if defaults or getattr(value, f.name) != _default(f))
        return {f.name: getattr(value, f.name) for f in kept}
    return value.tolist()


def _default(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()
