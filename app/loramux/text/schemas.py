"""JSON schemas as clients write them: restating them for llguidance, and asking what they allow."""

import json
import re
from collections.abc import Mapping
from typing import Any, TypeGuard

Schema = Mapping[str, Any]

_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$comment"}
_DEFINITIONS = ("$defs", "definitions")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", *_DEFINITIONS)
_SCHEMA_OR_LIST = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_MAX_HOPS = 16
_PLAIN_TEXT = re.compile(r"[\w .-]{1,128}")
_SPECIAL = re.compile(r"[\\.+*?()|\[\]{}^$]")

_FORMATS_OF_ANY_STRING = ("path", "file-path", "directory-path", "password", "binary")
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%d[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_FORMAT_PATTERNS = {f"uuid{version}": _UUID % version for version in range(1, 9)}


def restate(schema: Any, root: Schema) -> Any:
    """The schema, with what pydantic writes and llguidance lacks put in other words."""
    if isinstance(schema, list):
        return [restate(each, root) for each in schema]
    if not isinstance(schema, dict):
        return schema
    schema = dict(schema)
    for keyword in schema.keys() & _SCHEMA_OR_LIST:
        schema[keyword] = restate(schema[keyword], root)
    for keyword in schema.keys() & _SCHEMAS_BY_NAME:
        if isinstance(named := schema[keyword], dict):
            schema[keyword] = {name: restate(each, root) for name, each in named.items()}
    _restate_format(schema)
    _restate_tagged_union(schema)
    _restate_keys(schema, root)
    if "items" in schema:  # a typed set: no grammar can forbid repeats, and a set absorbs them
        schema.pop("uniqueItems", None)
    return schema


def _restate_format(schema: dict[str, Any]) -> None:
    name = str(schema.get("format"))
    if name in _FORMATS_OF_ANY_STRING:
        del schema["format"]
    elif name in _FORMAT_PATTERNS and "pattern" not in schema:
        schema["pattern"] = _FORMAT_PATTERNS[schema.pop("format")]


def _restate_tagged_union(schema: dict[str, Any]) -> None:
    """A tag with a default is optional in its own schema, but the union cannot do without it.

    Once it is required, the branches exclude each other, as `oneOf` needs.
    """
    discriminator, branches = schema.get("discriminator"), schema.get("oneOf")
    if isinstance(discriminator, dict) and isinstance(branches, list):
        tag = {"required": [discriminator.get("propertyName")]}
        schema["oneOf"] = [{"allOf": [branch, tag]} for branch in branches]
        del schema["discriminator"]


def _restate_keys(schema: dict[str, Any], root: Schema) -> None:
    """A dict's enum of keys becomes one pattern, so that its values' schema stands once."""
    keys = _resolve(schema.get("propertyNames"), root)
    names = keys.get("enum", [keys["const"]] if "const" in keys else None)
    is_only_a_list = keys.keys() <= {"enum", "const", "type", *_ANNOTATIONS}
    has_others = schema.keys() & {"properties", "patternProperties"}
    if isinstance(names, list) and is_only_a_list and not has_others:
        values = schema.get("additionalProperties", True)
        keys_pattern = "|".join(_SPECIAL.sub(r"\\\g<0>", str(name)) for name in names)
        schema["patternProperties"] = {f"^({keys_pattern})$": values}
        schema["additionalProperties"] = False
        del schema["propertyNames"]


def json_type(value: object) -> str | None:
    return _TYPES.get(type(value))


def is_only_of_type(schema: object, name: str) -> bool:
    return _says_only(schema, "type") and schema.get("type") == name


def is_any_string(schema: object) -> bool:
    return is_only_of_type(schema, "string")


def plain_choices(schema: Schema) -> list[str]:
    """The values of an enum of short strings that no notation needs to escape, or else none."""
    choices = schema.get("enum", [schema.get("const")])
    is_enum = _says_only(schema, "type", "enum") or _says_only(schema, "type", "const")
    if not (is_enum and schema.get("type", "string") == "string" and isinstance(choices, list)):
        return []
    is_plain = all(isinstance(each, str) and _PLAIN_TEXT.fullmatch(each) for each in choices)
    return choices if is_plain else []


def plain_items(schema: Schema) -> Schema | None:
    """The items' schema, if this is a list with no other rule."""
    items = schema.get("items")
    is_plain = _says_only(schema, "type", "items") and schema.get("type") == "array"
    return items if is_plain and isinstance(items, dict) else None


def alternatives(schema: Schema) -> list[Schema]:
    """The branches of a schema that is only a union, or else none."""
    branches, types = schema.get("anyOf"), schema.get("type")
    if _says_only(schema, "type") and isinstance(types, list):
        return [{"type": each} for each in types]
    is_union = _says_only(schema, "anyOf") and isinstance(branches, list)
    return (
        list(branches) if branches and is_union and all(type(x) is dict for x in branches) else []
    )


def allowed_types(schema: object, root: Schema) -> frozenset[str]:
    """The types that a value may have, with integers as numbers. If in doubt, all."""
    types: set[str | None] = set()
    pending = [schema]
    for _ in range(_MAX_HOPS):
        each = _resolve(pending.pop(), root)
        declared, values = each.get("type"), each.get("enum")
        branches = each.get("anyOf") or each.get("oneOf") or each.get("allOf")
        if declared:
            types.update(map(str, declared if isinstance(declared, list) else [declared]))
        elif isinstance(values, list) or "const" in each:
            types.update(map(json_type, values if isinstance(values, list) else [each["const"]]))
        elif isinstance(branches, list):
            pending += branches
        else:
            break
        if not pending:
            return frozenset("number" if name == "integer" else str(name) for name in types)
    return frozenset(_TYPES.values())


def flat_properties(schema: Schema) -> dict[str, Schema] | None:
    """Each property's schema, able to stand alone. None if the object has other rules too."""
    properties, required = schema.get("properties"), schema.get("required", [])
    known = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *_ANNOTATIONS}
    if not (isinstance(properties, dict) and isinstance(required, list) and schema.keys() <= known):
        return None
    if schema.get("additionalProperties") or not set(map(str, required)) <= properties.keys():
        return None
    text = json.dumps(schema)
    if '"#"' in text or '"#/properties' in text:  # references to the object itself
        return None
    if not all(isinstance(each, dict) for each in properties.values()):
        return None
    definitions = {keyword: schema[keyword] for keyword in _DEFINITIONS if keyword in schema}
    return {
        name: definitions | each if '"$ref"' in json.dumps(each) else each
        for name, each in properties.items()
    }


def _says_only(schema: object, *keywords: str) -> TypeGuard[Schema]:
    return isinstance(schema, dict) and schema.keys() <= {*keywords, *_ANNOTATIONS}


def _resolve(schema: object, root: Schema) -> Schema:
    """Follow a reference to one of the root's definitions. What is not understood allows all."""
    if isinstance(schema, dict) and isinstance(reference := schema.get("$ref"), str):
        keyword, _, name = reference.removeprefix("#/").partition("/")
        definitions = root.get(keyword)
        schema = definitions.get(name) if isinstance(definitions, dict) else None
    return schema if isinstance(schema, dict) else {}
