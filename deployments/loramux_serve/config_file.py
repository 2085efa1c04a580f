"""Reads `--config`: a Ray Serve config with this application in it, or the settings alone."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from loramux.errors import SettingsError
from loramux_serve import APP_NAME

_IMPORT_PATHS = ("loramux_serve:build_app", "loramux_serve.build_app")


class _Loader(yaml.SafeLoader):
    """Refuses a name given twice, where PyYAML would drop a value, and gives each error a line."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                name = repr(key.value) if value.value else "a name"  # a bare one may be an API key
                raise SettingsError(f"line {key.start_mark.line + 1} sets {name} again")
            seen.add(str(key.value))
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):  # Python's messages quote the value
            kind = node.tag.rpartition(":")[2]
            raise SettingsError(
                f"line {node.start_mark.line + 1} has a value that is no valid {kind}; if it is "
                "text, put it in quotes"
            ) from None


def read_config(path: Path) -> dict[str, Any]:
    """Return the settings in `path`, not yet validated."""
    try:
        text = Path(os.path.expanduser(path)).read_bytes()  # noqa: PTH111 - never raises
        content = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        raise SettingsError(f"{path} cannot be read: {_explain_without_text(error)}") from None
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise SettingsError(f"{path} cannot be read: {error}") from None
    if content is None:
        raise SettingsError(f"{path} is empty; leave out --config to serve the demo")
    content = _mapping(content, str(path))
    return _from_serve_config(content, path) if "applications" in content else content


def _explain_without_text(error: yaml.MarkedYAMLError) -> str:
    """PyYAML prints the line, and quotes words from it. Either may hold an API key."""
    parts = []
    for words, mark in ((error.context, error.context_mark), (error.problem, error.problem_mark)):
        if words:
            if not words.startswith(("expected", "could not find expected", "found character")):
                words = re.sub(r""" ?(['"]).*\1""", "", words)
            parts.append(
                words + (f" (line {mark.line + 1}, column {mark.column + 1})" if mark else "")
            )
    return ", ".join(parts)


def _from_serve_config(content: dict[str, Any], path: Path) -> dict[str, Any]:
    applications = content.pop("applications")
    if not isinstance(applications, list) or len(applications) != 1:
        raise SettingsError(f"{path} must list one application; start others with `serve run`")
    application = _mapping(applications[0], "The application")
    if application.pop("import_path", None) not in _IMPORT_PATHS:
        raise SettingsError(f"The import_path in {path} is not {_IMPORT_PATHS[0]}")
    http = _mapping(content.pop("http_options", None) or {}, "http_options")
    settings: dict[str, Any] = {name: http.pop(name) for name in ("host", "port") if name in http}
    settings |= _mapping(application.pop("args", None) or {}, "args")

    usual = {"name": APP_NAME, "route_prefix": "/"}
    rest = [*content.items(), *http.items(), *application.items()]
    if others := [name for name, value in rest if value not in (None, usual.get(name))]:
        raise SettingsError(
            f"{path} sets {others[0]!r}, which only Ray's own commands apply; start it with "
            "`serve run` or `serve deploy`"
        )
    return settings


def _mapping(value: object, label: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise SettingsError(f"{label} must be a mapping of names to values")
    return value
