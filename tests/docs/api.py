"""Write docs/api.md from the code: `python -m tests.docs.api`.

That page is also the record of the public interface, so a signature leaves it only with --breaking.
Annotations are left out: they name private aliases, and print differently in each Python.
"""

import argparse
import ast
import dataclasses
import dis
import importlib
import inspect
import re
import sys
from collections.abc import Mapping

import pydantic
import typer

from backendmap.cli import app
from tests.support.processes import ROOT

PAGE = ROOT / "docs/api.md"
COMMAND = "python -m tests.docs.api"
INTRODUCTION = f"""\
# API reference

Every public name, linked to the page that explains it. Anything else is private, and may change.
A row that starts with a dot belongs to the class above it; what a class inherits is under its base.
`help()` and the [full reference](api/backendmap.md) have the arguments, results and errors.
`{COMMAND}` writes this page.
"""

# For each module, the pages of the reference that explain its names. None takes the rest.
EXPLAINED = {
    "backendmap": {
        "mapping.md": "BackendMapping backends kind_of",
        "mapping.md#errors": "BackendImportError BackendNotInstalledError PluginError",
        "plugins.md#names": "Backend",
        "training.md#processes": "LaunchError average device init launch rank world_size",
        "training.md#the-optimizer": "clip_grad_norm_ optimizer",
        "pipeline-parallel.md#forward_backward": "forward_backward",
        "checkpoints.md#exact-resume": "DistributedSampler",
        "sharded-tensors.md": (
            "annotate_sharding const redistribute redistribute_replica_to_shard type_of"
        ),
        "sharded-tensors.md#checking": "check_across_ranks checked",
        "sharded-tensors.md#the-global-and-the-local-view": "call_global_view call_local_view",
        "sharded-tensors.md#groups-and-backends": "torch_mesh",
        "parallelize.md#the-mesh": "ParallelDims parallel_dims",
        "transfer.md": "iter_state_dict transfer",
        "model.md": None,
    },
    "backendmap.layout": {"layouts.md": None},
    "backendmap.registry": {
        "plugins.md#implementations": "EmbeddingBuilder LinearBuilder NormBuilder",
        "registry.md": None,
    },
    "backendmap.parallel": {
        "parallelize.md": "parallelize",
        "plans.md#a-style-of-your-own": "ParallelStyle register_style",
        "context-parallel.md#the-plan": "CPInput CPOutput ParamId",
        "context-parallel.md#attention": "AttentionConfig AttentionRegistry",
        "planner.md": "Estimate Suggestion estimate suggest",
        "plans.md": None,
    },
    "backendmap.checkpoint": {"checkpoints.md": None},
    "backendmap.adapters": {"adapters.md": None},
    "backendmap.integrations.transformers": {
        "pretrained.md": "from_pretrained",
        "trainers.md": None,
    },
    "backendmap.integrations.trl": {"trl.md": None},
    "backendmap.integrations.accelerate": {"trainers.md": None},
    "backendmap.integrations.lightning": {"lightning.md": None},
    "backendmap.plugin": {
        "plugins.md#runtime": "Group Runtime",
        "plugins.md#storage": "Piece Storage",
        "plugins.md#the-toolkit": None,
    },
    "backendmap.testing": {"plugins.md#the-conformance-kit": None},
}

# Only pydantic and pytest use these.
HOOKS = {
    "model_config",
    "model_post_init",
    "pytest_generate_tests",
    "teardown_class",
    "test_ability",
}
# What a class overrides of theirs is their interface.
LIBRARIES = ("accelerate", "lightning", "transformers", "trl")
EMPTY = inspect.Parameter.empty


def public():
    """Yield the module, name, object and page of each public name."""
    for path, pages in EXPLAINED.items():
        module = importlib.import_module(path)
        for name in sorted(module.__all__):
            page = next(p for p, names in pages.items() if names is None or name in names.split())
            yield path, name, getattr(module, name), f"reference/{page}"


def library_bases(cls):
    return [base for base in cls.__mro__ if base.__module__.partition(".")[0] in LIBRARIES]


def is_literal(value):
    if type(value) in (tuple, list):
        return all(map(is_literal, value))
    return value is None or type(value) in (bool, int, float, str) or value == {}


class Shown:
    """A default as it is typed, or three dots if its repr might vary."""

    def __init__(self, value):
        self.text = repr(value).replace("'", '"') if is_literal(value) else "..."

    def __repr__(self):
        return self.text


def arguments(parameters):
    kept = [
        p.replace(annotation=EMPTY, default=EMPTY if p.default is EMPTY else Shown(p.default))
        for p in parameters
        if not p.name.startswith("_")
    ]
    return str(inspect.Signature(kept))


def parameters_of(function, skip=0):
    return list(inspect.signature(function).parameters.values())[skip:]


def constructor(cls):
    """Return the arguments that make an instance; nothing if the class does not declare any."""
    if issubclass(cls, pydantic.BaseModel):
        by_position = cls.__init__ is not pydantic.BaseModel.__init__
        kind = (
            inspect.Parameter.POSITIONAL_OR_KEYWORD
            if by_position
            else inspect.Parameter.KEYWORD_ONLY
        )
        found = [
            inspect.Parameter(
                name,
                kind,
                default=EMPTY
                if field.is_required()
                else field.get_default(call_default_factory=True),
            )
            for name, field in cls.model_fields.items()
        ]
        return arguments(found) if found else ""
    if not inspect.isfunction(cls.__init__):
        return ""
    if library_bases(cls) and "__init__" not in vars(cls):
        return ""
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    made = {f.name: f.default_factory() for f in fields if callable(f.default_factory)}
    found = parameters_of(cls.__init__, skip=1)
    return arguments(p.replace(default=made.get(p.name, p.default)) for p in found)


def summary(obj):
    return (inspect.getdoc(obj) or "").partition("\n")[0]


def described_attributes(cls):
    """Return the first sentence of each entry under "Attributes:" in a class's docstring."""
    section = inspect.cleandoc(cls.__doc__ or "").partition("Attributes:\n")[2].partition("\n\n")[0]
    entries = re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", section, re.M)
    texts = {name: re.split(r"(?<=\.) ", " ".join(text.split()))[0] for name, text in entries}
    return {name: text[0].upper() + text[1:] for name, text in texts.items()}


def members(cls):
    """Return the summary of each public method and attribute, also if inherited, by signature."""
    names, described = set(), {}
    if library_bases(cls):
        return {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("backendmap."):
            names |= {*vars(base), *inspect.get_annotations(base)}
            if inspect.isfunction(start := vars(base).get("__init__")):
                names |= {i.argval for i in dis.get_instructions(start) if i.opname == "STORE_ATTR"}
            described |= described_attributes(base)
    # The constructor shows the defaults of fields.
    is_value = dataclasses.is_dataclass(cls) or issubclass(cls, pydantic.BaseModel)
    found = {}
    for name in sorted(name for name in names - HOOKS if not name.startswith("_")):
        raw, text = inspect.getattr_static(cls, name, EMPTY), described.get(name, "")
        if inspect.isfunction(raw) or isinstance(raw, classmethod | staticmethod):
            method = getattr(cls, name)
            own = arguments(parameters_of(method, skip=inspect.isfunction(raw)))
            found[f".{name}{own}"] = summary(method)
        elif isinstance(raw, property | type) and raw is not EMPTY:
            found[f".{name}"] = summary(raw) or text
        elif is_literal(raw) and not is_value and not isinstance(raw, dict | list):
            found[f".{name} = {Shown(raw)}"] = text
        else:
            found[f".{name}"] = text
    return found


def bases(cls, classes):
    """Return the nearest bases that a user can name."""
    named = [
        base
        for base in cls.__mro__[1:-1]
        if base in (*classes, Mapping, pydantic.BaseModel)
        or base.__module__ == "builtins"
        or (base in library_bases(cls)[:1] and base.__name__ == cls.__name__)
    ]
    return [base for base in named if not any(base in other.__mro__[1:] for other in named)]


def base_name(base):
    package = base.__module__.partition(".")[0]
    return f"{package}.{base.__name__}" if package in LIBRARIES else base.__name__


def row(first, second):
    text = second.replace("``", "`").replace("|", "\\|")
    return f"| {first} | {text} |"


def class_rows(name, cls, page, classes):
    parents = bases(cls, classes)
    derived = "".join(f", from `{base_name(base)}`" for base in parents)
    yield row(f"class [`{name}{constructor(cls)}`]({page}){derived}", summary(cls))
    inherited = {signature for base in parents for signature in members(base)}
    own = {key: text for key, text in members(cls).items() if key not in inherited}
    if bare := [f"`{key}`" for key, text in own.items() if not text]:
        yield row(", ".join(bare), "")
    yield from (row(f"`{key}`", text) for key, text in own.items() if text)


def option(parameter):
    """Return how an argument or a flag of a command is typed, with its default."""
    if parameter.param_type_name == "argument":
        return parameter.name.upper() if parameter.required else f"[{parameter.name.upper()}]"
    flags = ", ".join([*parameter.opts, *parameter.secondary_opts])
    if parameter.is_flag:
        return flags
    if parameter.required:
        return f"{flags} VALUE (required)"
    return f"{flags} VALUE" if parameter.default is None else f"{flags} VALUE ({parameter.default})"


def command_rows():
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        given = [option(p) for p in command.params if p.param_type_name == "argument"]
        usage = " ".join(["backendmap", name, *given])
        yield row(f"[`{usage}`](reference/cli.md#{name})", command.help.partition("\n")[0])
        flags = {option(p): p.help for p in command.params if p.param_type_name == "option"}
        yield from (row(f"`{flag}`", flags[flag] or "") for flag in sorted(flags))


def render():
    names = list(public())
    classes = [obj for _, _, obj, _ in names if inspect.isclass(obj)]
    tables = {}
    for module, name, obj, page in names:
        rows = tables.setdefault(module, [])
        if name != obj.__name__:
            rows.append(row(f"[`{name}`]({page})", f"Another name for `{obj.__name__}`."))
        elif inspect.isclass(obj):
            rows += class_rows(name, obj, page, classes)
        else:
            rows.append(row(f"[`{name}{arguments(parameters_of(obj))}`]({page})", summary(obj)))
    tables["Command line"] = list(command_rows())
    lines = [INTRODUCTION]
    for title, rows in tables.items():
        lines += [f"## {title}", "", "| Name | Summary |", "|---|---|", *rows, ""]
    return "\n".join(lines)


def signatures(page):
    """Return what a page promises: each signature, member, base and flag, with what it is in."""
    found, section, owner = set(), "", ""
    for line in page.splitlines():
        if line.startswith("## "):
            section = line[3:]
        elif line.startswith("| "):
            spans = re.findall(r"`(.+?)`", line.split(" | ")[0])
            if "[`" in line:
                found.add(f"{section}: {spans[0]}")
                owner = re.split(r"\(| [A-Z[]", spans.pop(0))[0]
            found |= {f"{section}: {owner} {span}" for span in spans}
    return found


def parse(signature):
    """Return a signature without its parameters, and those as (kind, name, default)."""
    found = re.fullmatch(r"([^(]*\w)(\(.*\))", signature)
    if found is None:
        return signature, []
    given = ast.parse(f"def f{found[2]}: ...").body[0].args
    ordered = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(ordered) - len(given.defaults)) + given.defaults
    rows = [
        *(
            (f"{at}{'/' * (a in given.posonlyargs)}", a, defaults[at])
            for at, a in enumerate(ordered)
        ),
        *(("keyword", *pair) for pair in zip(given.kwonlyargs, given.kw_defaults, strict=True)),
        *(
            (stars, a, ast.Constant(...))
            for stars, a in [("*", given.vararg), ("**", given.kwarg)]
            if a
        ),
    ]
    return found[1], [(kind, a.arg, default and ast.unparse(default)) for kind, a, default in rows]


def broken(released, current):
    """Return the released signatures that are gone, changed or given a required parameter."""
    now = dict(map(parse, current))

    def holds(name, parameters):
        added = set(now.get(name, ())) - set(parameters)
        kept = name in now and set(parameters) <= set(now[name])
        return kept and all(default is not None for _, _, default in added)

    return sorted(signature for signature in released if not holds(*parse(signature)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--breaking", action="store_true", help="also record changes and removals")
    options, page = parser.parse_args(), render()
    lost = broken(signatures(PAGE.read_text(encoding="utf-8")), signatures(page))
    if lost and not options.breaking:
        sys.exit("\n".join(["Changed or gone; pass --breaking if that is meant:", *sorted(lost)]))
    PAGE.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
