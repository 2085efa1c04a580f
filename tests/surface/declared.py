"""The part of the public surface that signatures, schemas and the docs declare."""

import dataclasses
import inspect
import json
import pkgutil
import re
from pathlib import Path

import typer

import loramux
import loramux_serve
from loramux import errors
from loramux.config import Settings
from loramux_serve import cli
from loramux_serve.ingress import Ingress

ROOT = Path(loramux.__file__).parents[2]


def describe_function(label, function):
    yield label
    parameters = inspect.signature(function).parameters.values()
    for position, each in enumerate(each for each in parameters if each.name != "self"):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{label} takes any {each.kind.description}"
            continue
        if each.kind != each.KEYWORD_ONLY:
            yield f"{label} takes {each.name} at position {position}"
        if each.kind != each.POSITIONAL_ONLY:
            yield f"{label} takes {each.name} by name"
        if each.default is each.empty:
            yield f"{label} needs {each.name}"


def describe_schema(label, schema, document, path="", is_one_form_of_several=False):
    """The fields of a JSON schema, with the types and the listed values that each takes."""
    if "$ref" in schema:
        *_, name = schema["$ref"].split("/")
        schema = (document.get("$defs") or document["components"]["schemas"])[name]
    field = f"{label} takes {path.rstrip('.')}" if path else label
    yield field
    forms = [
        form for form in schema.get("anyOf", schema.get("oneOf", [])) if form != {"type": "null"}
    ]
    for form in forms:
        yield from describe_schema(
            label, form, document, path, is_one_form_of_several or len(forms) > 1
        )
    if values := schema.get("enum", [schema["const"]] if "const" in schema else []):
        yield from (f"{field} as {schema['type']} {json.dumps(value)}" for value in values)
    elif path and "type" in schema:
        yield f"{field} as {schema['type']}"
    if not is_one_form_of_several:
        yield from (f"{field} needs {name}" for name in schema.get("required", []))
    members = {"[]": schema.get("items"), "*": schema.get("additionalProperties")}
    for name, member in (members | schema.get("properties", {})).items():
        if isinstance(member, dict):
            inner = f"{path}{name}.".replace(".[]", "[]")
            yield from describe_schema(label, member, document, inner, is_one_form_of_several)


def python_names():
    def methods(label, kind):
        for name, member in inspect.getmembers(kind):
            if name.startswith("_") and name not in ("__enter__", "__exit__"):
                continue
            if inspect.isfunction(member) and not name.startswith("_"):
                yield from describe_function(f"{label}.{name}", member)
            else:
                yield f"{label}.{name}"

    for name in loramux.__all__:
        yield f"loramux.{name}"
        if issubclass(kind := getattr(loramux, name), Exception):
            yield from (f"loramux.{name} is a {base.__name__}" for base in kind.__mro__[1:-2])
    yield from (f"loramux.LoramuxError.{name}" for name in vars(loramux.LoramuxError("")))
    yield from (
        f"loramux.Completion.{each.name}" for each in dataclasses.fields(loramux.Completion)
    )
    yield from describe_function("loramux.Completion", loramux.Completion)
    yield f"loramux.TokenLogprobs unpacks to {', '.join(loramux.TokenLogprobs._fields)}"
    schema = loramux.SamplingParams.model_json_schema()
    yield from describe_schema("loramux.SamplingParams", schema, schema)
    yield from describe_function("loramux.LLM", loramux.LLM)
    yield from methods("loramux.LLM", loramux.LLM)
    for name in loramux_serve.__all__:
        yield from describe_function(f"loramux_serve.{name}", getattr(loramux_serve, name))
    yield from methods(f"get_app_handle({loramux_serve.APP_NAME!r})", Ingress)


def shown_import_paths():
    """Every dotted name and every `from ... import` of ours in the docs and examples."""
    pages = [ROOT / "README.md", ROOT / "serve_config.yaml", *ROOT.glob("docs/*.md")]
    text = "\n".join(page.read_text() for page in [*pages, *ROOT.glob("examples/*.*")])
    paths = set(re.findall(r"(?<![\w/-])loramux(?:_serve)?(?:[.:][A-Za-z_]\w*)+", text))
    for module, names in re.findall(r"from (loramux[\w.]*) import (\([^)]*|[\w, ]+)", text):
        paths |= {f"{module}:{name}" for name in re.findall(r"(\w+)(?: as \w+)?", names)}
    return paths


def leads_somewhere(path):
    try:
        pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError):
        return False
    return True


def import_paths(known):
    """Of those that are shown now, or were in `known`, the ones that work."""
    earlier = {line.removeprefix("import: ") for line in known if line.startswith("import: ")}
    return filter(leads_somewhere, shown_import_paths() | earlier)


def settings():
    schema = Settings.model_json_schema()
    return describe_schema("a config", schema, schema)


def commands(command=None, words="loramux"):
    command = command or typer.main.get_command(cli.app)
    yield words
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for position, argument in enumerate(arguments):
        yield f"{words} takes {argument.name.upper()} at position {position}"
        if argument.required:
            yield f"{words} needs {argument.name.upper()}"
    for option in [each for each in command.params if each not in arguments]:
        value = "" if option.is_flag else " VALUE..." if option.multiple else " VALUE"
        yield from (f"{words} takes {flag}{value}" for flag in option.opts + option.secondary_opts)
        if option.envvar:
            yield f"{words} reads ${option.envvar}"
        if option.required:
            yield f"{words} needs {option.opts[0]}"
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{words} {name}")


def requests(document):
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            route = f"{method.upper()} {path}"
            for query in [
                each for each in operation.get("parameters", []) if each["in"] == "query"
            ]:
                yield f"{route} takes ?{query['name']}"
                if query["required"]:
                    yield f"{route} needs ?{query['name']}"
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
            yield from describe_schema(route, body.get("schema", {}), document)


def error_codes():
    for kind in vars(errors).values():
        if inspect.isclass(kind) and issubclass(kind, errors.LoramuxError):
            yield f"{kind.status} {kind.code}"
