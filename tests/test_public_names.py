"""Everything that a program can be written against, pinned in `public_names.txt`.

A line may be added to that file. Removing or changing one breaks somebody's program. To rewrite it:

    python -m tests.test_public_names > tests/public_names.txt
"""

import dataclasses
import inspect
from pathlib import Path
from types import SimpleNamespace

import typer

import loramux
import loramux_serve
from loramux import errors
from loramux.api.routes.app import create_app
from loramux.config import Settings, TenantSettings
from loramux_serve import cli
from loramux_serve.ingress import Ingress


def describe_function(label, function):
    """Its parameters' names, order and kinds, and which of them may be left out."""
    signature = inspect.signature(function)
    parameters = [
        each.replace(
            annotation=each.empty, default=each.empty if each.default is each.empty else ...
        )
        for each in signature.parameters.values()
        if each.name != "self"
    ]
    return f"{label}{inspect.Signature(parameters)}".replace("Ellipsis", "...")


def describe_methods(label, kind):
    for name, member in vars(kind).items():
        if inspect.isfunction(member) and not name.startswith("_"):
            yield describe_function(f"{label}.{name}", member)
        elif isinstance(member, property) and not name.startswith("_"):
            yield f"{label}.{name}"


def python_names():
    for name in loramux.__all__:
        yield f"loramux.{name}"
    fields = {
        "SamplingParams": loramux.SamplingParams.model_fields,
        "Completion": [field.name for field in dataclasses.fields(loramux.Completion)],
        "TokenLogprobs": loramux.TokenLogprobs._fields,
        "LoramuxError": vars(loramux.LoramuxError("")),
    }
    yield from (f"loramux.{kind}.{name}" for kind in fields for name in fields[kind])
    yield describe_function("loramux.LLM", loramux.LLM)
    yield from describe_methods("loramux.LLM", loramux.LLM)
    for name in loramux_serve.__all__:
        yield describe_function(f"loramux_serve.{name}", getattr(loramux_serve, name))
    yield from describe_methods(f"get_app_handle({loramux_serve.APP_NAME!r})", Ingress)


def settings():
    yield from Settings.model_fields
    yield from (f"tenants.*.{name}" for name in TenantSettings.model_fields)


def commands(command=None, words="loramux"):
    command = command or typer.main.get_command(cli.app)
    arguments = [each.name for each in command.params if each.param_type_name == "argument"]
    yield " ".join([words, *map(str.upper, arguments)])
    for option in command.params:
        if option.param_type_name == "option":
            variable = [f"${option.envvar}"] if option.envvar else []
            yield " ".join([words, *option.opts, *option.secondary_opts, *variable])
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{words} {name}")


def routes():
    document = create_app(SimpleNamespace(settings=Settings.parse({}))).openapi()

    def fields(schema, path):
        if "$ref" in schema:
            schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
        for inner in [*schema.get("anyOf", []), *filter(None, [schema.get("items")])]:
            yield from fields(inner, path)
        for name, inner in schema.get("properties", {}).items():
            yield f"{path}{name}"
            yield from fields(inner, f"{path}{name}.")

    def body(part):
        return part.get("content", {}).get("application/json", {}).get("schema", {})

    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            yield (route := f"{method.upper()} {path}")
            queries = [each for each in operation.get("parameters", []) if each["in"] == "query"]
            yield from (f"{route} ?{each['name']}" for each in queries)
            yield from fields(body(operation.get("requestBody", {})), f"{route} takes ")
            yield from fields(body(operation["responses"]["200"]), f"{route} gives ")


def error_codes():
    for kind in vars(errors).values():
        if inspect.isclass(kind) and issubclass(kind, errors.LoramuxError):
            yield f"{kind.status} {kind.code}"


def public_names():
    groups = {
        "python": python_names(),
        "setting": settings(),
        "command": commands(),
        "http": routes(),
        "error": error_codes(),
    }
    return {f"{group}: {name}" for group, names in groups.items() for name in names}


def test_no_public_name_comes_or_goes_unnoticed():
    pinned = set(Path(__file__).with_name("public_names.txt").read_text().splitlines())
    actual = public_names()
    assert not pinned - actual, "programs rely on these"
    assert not actual - pinned, "add these to public_names.txt, if they are to stay for good"


if __name__ == "__main__":
    print(*sorted(public_names()), sep="\n")
