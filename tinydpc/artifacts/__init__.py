"""model.json, policy.json and verification.json, and the hashes that tie each to its inputs."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import MISSING, Field, fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tinydpc import files, models
from tinydpc.aeroshield.board import VIRTUAL
from tinydpc.control.controller import Controller, Guard
from tinydpc.control.migration import from_format_1, recipes_of_format_1
from tinydpc.errors import InputError
from tinydpc.export import fixed, twin
from tinydpc.problem import Problem, userplant
from tinydpc.problem.settings import DeadTime

FORMAT_VERSION = 2
OPTIONS = {"validate": object, "columns": dict, "validate_columns": dict, "rows": str | None}
LOGS = {"data": list, "hashes": list, **OPTIONS}
MODEL = {"parameters": dict, "plant": str, "logs": LOGS, "recorded": dict, "simulated": bool}
FILES = {  # the command that writes each, and the entries that later commands rely on
    "model.json": ("identify", MODEL),
    "policy.json": ("train", {"controller": dict, "trained_from": dict, "seed": int, "ended": str}),
    "verification.json": ("verify", {"passed": bool, "checks": list, "report": str}),
}

Document = dict[str, Any]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blame the file for whatever goes wrong in using its content."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        cure = f"undo the edit, or remove it and run `tinydpc {FILES[path.name][0]}`"
        raise InputError(f"{path} is damaged ({type(error).__name__}: {error}); {cure}") from None


def migrate(name: str, document: Document) -> Document:
    """The content of the file `name` in today's format. Each change of format has a step here."""
    if document["format_version"] < 2 and name == "model.json":
        document["simulated"] = document["recorded"].get("port") in VIRTUAL
        document["logs"]["rows"] = None
    if document["format_version"] < 2 and name == "policy.json":
        document |= {"controller": from_format_1(document["controller"]), "migrated": True}
    return document | {"format_version": FORMAT_VERSION}


def save(path: Path, document: Document) -> Document:
    """Write the document, and return it as `load` will."""
    text = json.dumps({"format_version": FORMAT_VERSION, **document}, indent=1, default=_plain)
    files.write_atomically(path, text + "\n")
    return dict(json.loads(text))


def load(path: Path) -> Document:
    command, entries = FILES[path.name]
    if not path.exists():
        raise InputError(f"there is no {path} yet; run `tinydpc {command}` first")
    with reading(path):
        document = json.loads(path.read_bytes())
        if document["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path} is from a newer tinydpc; upgrade to read it")
        _require(document := migrate(path.name, document), entries)
        return dict(document)


def previous(path: Path) -> Document:
    """What an earlier run left at `path`; empty if there was none."""
    return load(path) if path.exists() else {}


def current_model(p: Problem, out: Path) -> tuple[models.Model, Document]:
    """The model in OUT and its document, unless it is stale or damaged. OUT must be writable."""
    fitted = load(path := out / "model.json")
    files.claim(out)
    if not describes(fitted, p, out):
        raise InputError(f"{path} is stale: it is for another plant; run `tinydpc identify`")
    with reading(path):
        _require(fitted["parameters"], dict.fromkeys(p.parameters, int | float))
        model = models.restore(p, fitted)
        for name in model.parameters.keys() - p.disturbances.keys():
            np.asarray_chkfinite(fitted["parameters"][name], float)
        if min(*np.asarray_chkfinite(model.delays), *model.errors.values(), 0) < 0:
            raise ValueError("a dead time or a standard error is negative")
        if not p.plant:  # a step tries the shape of each matrix
            model.step(model.guess(), p.safe_input[:, None], model.parameters)
        return model, fitted


@reading(Path("policy.json"))
def controller_of(policy: Document) -> Controller:
    """The policy's controller. It is stepped in both number formats, which tries every entry."""
    stored = dict(policy["controller"])
    layers = tuple((np.array(w, float), np.array(b, float)) for w, b in stored.pop("layers"))
    guards = tuple(Guard(*(np.array(a, float) for a in guard)) for guard in stored.pop("guards"))
    thresholds = tuple(np.array(a, float) for a in stored.pop("thresholds"))
    names = {key: tuple(map(str, stored.pop(key))) for key in ("outputs", "inputs")}
    arrays = {k: np.array(v, float) for k, v in stored.items() if isinstance(v, list)}
    stored |= arrays | names
    c = Controller(**stored, layers=layers, guards=guards, thresholds=thresholds)
    if any(np.isnan(a).any() for a in (*arrays.values(), *thresholds, *sum(layers + guards, ()))):
        raise ValueError("an entry is not a number")
    twin.sampled_error(c, fixed.quantise(c))
    return c


def digest(*parts: Any) -> str:
    """A hash of settings. Those left at their defaults do not count, so new keys stale nothing."""
    return files.digest(json.dumps(parts, default=lambda part: _plain(part, False)).encode())


def rig_digest(p: Problem) -> str:
    """What else decides the experiments that a virtual port records."""
    return digest({name: entry.rig for name, entry in p.parameters.items()}, p.inputs, p.outputs)


def plant_digest(p: Problem) -> str:
    """The settings and the code that a fit depends on. The last two parts count only if used."""
    delays = {name: u.dead_time for name, u in p.inputs.items() if u.dead_time != DeadTime()}
    return digest(
        userplant.source(p.plant) if p.plant else p.linear,
        [p.period, p.discrete, p.substeps, p.linearise_at, p.networks, p.identify, list(p.inputs)],
        {name: state.bounds for name, state in p.states.items()},
        {name: output.state for name, output in p.outputs.items()},
        {name: (entry.value, entry.fixed, entry.bounds) for name, entry in p.parameters.items()},
        *filter(None, [delays, {k: (d.range, d.measured) for k, d in p.disturbances.items()}]),
    )


def equations_digest(p: Problem) -> str:
    return files.digest(userplant.fingerprint(p) if p.plant else b"")


def describes(fitted: Document, p: Problem, out: Path) -> bool:
    """Whether the model is of this plant. Format 1 has no `equations`, so a note holds them."""
    if fitted.get("plant") != plant_digest(p):
        return False
    now, note = equations_digest(p), out / f".equations-{fitted['plant']}"
    if "equations" not in fitted and not note.exists():
        files.write_atomically(note, now)
    return now == (fitted.get("equations") or note.read_text())


def trained_from(p: Problem, fitted: Document, tables: Sequence[Any] = ()) -> dict[str, str]:
    """What a policy depends on, its seed aside. What format 1 lacks counts only if it is there."""
    spreads = {name: entry.spread for name, entry in p.parameters.items()}
    tables = tables or (p.controller, p.loss, p.train, p.robustness)
    recipe = (p.states, p.inputs, p.outputs, spreads, *tables)
    model = filter(None, map(fitted.get, ("dead_time", "linear", "equations")))
    return {
        "model": digest(fitted["parameters"], *model),
        "problem": digest(fitted["plant"], *recipe, *filter(None, [p.disturbances])),
    }


def changed(p: Problem, fitted: Document, policy: Document) -> str:
    """What is no longer as the policy was `trained_from`: "model", "problem", or nothing."""
    recipes = recipes_of_format_1(p) if policy.get("migrated") else [()]
    accepted = [trained_from(p, fitted, tables) for tables in recipes]
    for source in ("model", "problem"):
        if policy["trained_from"].get(source) not in [hashes[source] for hashes in accepted]:
            return source
    return ""


def subject(p: Problem, c: Controller, policy: Document) -> str:
    """What a verdict is about: the integer controller, its plant and the criteria."""
    return digest(fixed.quantise(c).hash, policy["trained_from"], p.verify)


def _require(table: Document, kinds: Any) -> None:
    for key, kind in kinds.items():
        if isinstance(kind, dict):
            _require(table[key], kind)
        elif not isinstance(table[key], kind) or (kind is int and table[key] < 0):
            raise TypeError(f"{key} cannot be {table[key]!r:.40}")


def _plain(value: Any, defaults: bool = True) -> Any:
    if is_dataclass(value):
        kept = (f for f in fields(value) if defaults or getattr(value, f.name) != _default(f))
        return {f.name: getattr(value, f.name) for f in kept}
    return value.tolist()


def _default(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()
