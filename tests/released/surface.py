"""Describes the public surface as nested promises, and finds those that are no longer kept.

A description holds only what a caller may rely on. So a parameter that becomes optional gains a
promise and passes, and one that becomes required loses a promise and fails.
"""

import dataclasses
import inspect
from importlib import import_module
from typing import get_type_hints

import httpx
import typer
from pydantic import BaseModel

import babylon_rl
from tests.released.homes import differences
from tests.released.internals import app, bridge_app, gateway_app

FLOWS = (
    "train.train",
    "schedule.hourly",
    "schedule.backfill",
    "schedule.ingest",
    "evaluate.benchmark",
    "evaluate.ab_test",
    "release.deploy",
    "release.rollback",
    "release.watch",
)
_OPERATORS = ("__contains__", "__eq__", "__hash__", "__lt__")
_HOOKS = ("settings_customise_sources",)


def library():
    return {name: _public(getattr(babylon_rl, name)) for name in babylon_rl.__all__}


def results():
    """Describe the classes that public functions return, though they have no public name."""
    functions = {
        "deploy": babylon_rl.deploy,
        "rollback": babylon_rl.rollback,
        "flows.train.train": _flow("train.train").fn,
    }
    return {
        name: {"attributes": _present(_fields(get_type_hints(function)["return"]))}
        for name, function in functions.items()
    }


def commands():
    return dict(_commands("babylon-rl", typer.main.get_command(app)))


def settings():
    return _present(_setting_names(babylon_rl.Settings))


def flows():
    return {
        f"babylon_rl.flows.{path}": {"name": _flow(path).name} | _function(_flow(path).fn)
        for path in FLOWS
    }


def routes():
    gateway = gateway_app(babylon_rl.load_settings(ambient=False))
    return {"gateway": _routes(gateway), "bridge": _routes(bridge_app())}


SECTIONS = {
    section.__name__: section for section in (library, results, commands, settings, flows, routes)
}


def deployments(api_url):
    """Return the names of the deployments that a Prefect server holds."""
    with httpx.Client(base_url=api_url, timeout=180, trust_env=False) as client:
        names = {flow["id"]: flow["name"] for flow in client.post("/flows/filter").json()}
        found = client.post("/deployments/filter").json()
    return sorted(f"{names[deployment['flow_id']]}/{deployment['name']}" for deployment in found)


def broken_promises(released, current):
    return differences(released, current) + list(_newly_required(released, current))


def _newly_required(released, current, place=""):
    if not (isinstance(released, dict) and isinstance(current, dict)):
        return
    for key, value in current.items():
        if key in released:
            yield from _newly_required(released[key], value, f"{place}/{key}")
        elif place.endswith("/parameters") and not value.keys() & {"default", "optional"}:
            yield f"{place}/{key} is new, and must be optional"


def _present(names):
    return dict.fromkeys(sorted(names), True)


def _promises(**facts):
    return {name: fact for name, fact in facts.items() if fact is not None and fact is not False}


def _flow(path):
    module, name = path.split(".")
    return getattr(import_module(f"babylon_rl.flows.{module}"), name)


def _public(value):
    return _class(value) if inspect.isclass(value) else _function(value)


def _function(function):
    if inspect.iscoroutinefunction(function):
        kind = "coroutine"
    elif inspect.isasyncgenfunction(function):
        kind = "async iterator"
    elif inspect.isasyncgenfunction(inspect.unwrap(function)):
        kind = "async context manager"
    else:
        kind = "function"
    return {"kind": kind, "parameters": _parameters(function)}


def _parameters(function):
    described = {}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        kind = parameter.kind
        if kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            described["*" if kind is parameter.VAR_POSITIONAL else "**"] = {"optional": True}
            continue
        described[parameter.name] = _promises(
            position=None if kind is parameter.KEYWORD_ONLY else position,
            keyword=kind is not parameter.POSITIONAL_ONLY,
            default=None if parameter.default is parameter.empty else repr(parameter.default),
        )
    return described


def _class(cls):
    bases = [
        base.__name__
        for base in cls.__mro__[1:]
        if base in (BaseModel, Exception, ValueError) or base.__name__ in babylon_rl.__all__
    ]
    described = {"bases": _present(bases), "members": _members(cls)}
    if cls is babylon_rl.Settings:  # Its defaults may change, and `settings` holds its names.
        return described
    if issubclass(cls, BaseModel):
        fields = cls.model_fields
        return described | {"parameters": {name: _field(field) for name, field in fields.items()}}
    if inspect.isfunction(cls.__init__):
        return described | {"parameters": _parameters(cls)}
    return described


def _field(field):
    default = None if field.is_required() else repr(field.get_default(call_default_factory=True))
    return _promises(alias=field.alias, default=default)


def _members(cls):
    """Describe the methods and properties that the package defines, and not those of pydantic."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("babylon_rl")]
    members = {}
    for name in sorted({name for base in ours for name in vars(base)}):
        member = getattr(cls, name, None)
        if name in _OPERATORS and inspect.isfunction(member):
            members[name] = {"kind": "operator"}
        elif name.startswith(("_", "model_")) or name in _HOOKS:
            continue
        elif isinstance(member, property):
            members[name] = {"kind": "property"}
        elif inspect.isroutine(member):
            members[name] = _function(member)
    return members


def _fields(cls):
    if issubclass(cls, BaseModel):
        return [*cls.model_fields, *cls.model_computed_fields]
    return [field.name for field in dataclasses.fields(cls)]


def _setting_names(model, prefix=""):
    for name, field in model.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from _setting_names(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name


def _commands(name, command):
    parameters, arguments = {}, 0
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            arguments += 1
            spellings, takes = [f"argument {arguments}"], "a value"
        else:
            spellings = [*parameter.opts, *parameter.secondary_opts]
            takes = "nothing" if parameter.is_flag else "a value"
        promises = _promises(
            takes=takes,
            optional=not parameter.required,
            repeats=parameter.multiple or parameter.nargs == -1,
        )
        parameters |= dict.fromkeys(spellings, promises)
    subcommands = getattr(command, "commands", {})
    runs = not subcommands or command.invoke_without_command
    yield name, _promises(runs=runs) | {"parameters": parameters}
    for word, subcommand in subcommands.items():
        yield from _commands(f"{name} {word}", subcommand)


def _routes(web_app):
    return _present(
        f"{method} {route.path}" for route in web_app.routes for method in route.methods
    )
