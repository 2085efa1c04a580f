"""Reads a tenant's API keys from the config, a variable and a file.

Whatever is taken for a key lets its sender in. So text that may be something else, such as a
heading or a name beside a key, is refused by its line. No message quotes what it refuses.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from loramux.config import TenantSettings
from loramux.errors import SettingsError

_KEY = r""" "[^"]*" | '[^']*' | [^\s,"'\#] [^\s,]* """
_COMMENT = r"(?: (?<![^\s,]) \# .* )?"
_FILE_LINE = re.compile(rf"\s*+ ({_KEY})? \s*+ {_COMMENT}", re.VERBOSE)
_VARIABLE_LINE = re.compile(
    rf"\s*+ ((?:{_KEY})? (?: \s*+,\s*+ (?:{_KEY})? )*) \s*+ {_COMMENT}", re.VERBOSE
)
_NOT_A_KEY = re.compile(
    r"""
      [\W_]+                                     # a rule, or a bracket of JSON
    | (// | [\[{<]) .*                           # another language's comment, list or section
    | .* (; .* | [:"'])                          # a row of a table, a label, half of a quote
    | (api[_-]?)? (key|token|secret)s?           # a heading
    | \w* (key|token|secret)s? = [^=] .*         # a line of a .env file
    """,
    re.VERBOSE | re.IGNORECASE,
)
_FITS_A_HEADER = re.compile(r"[\x20-\x7e\xa0-\xff]*")


def read_keys(name: str, tenant: TenantSettings) -> Iterator[str]:
    """Raises `SettingsError` for a source that is missing, or that holds anything else."""
    for place, text in _read_sources(f"The tenant {name!r}", tenant):
        if not _FITS_A_HEADER.fullmatch(key := text.strip()):
            raise SettingsError(
                f"{place} has a character that an HTTP header cannot carry, such as a curly "
                "quote or an invisible one",
                "tenants",
            )
        if key:
            yield key


def _read_sources(owner: str, tenant: TenantSettings) -> Iterator[tuple[str, str]]:
    """Each key, after the words for where it stands."""
    for number, secret in enumerate(tenant.keys, 1):
        yield f"{owner}: key {number}", secret.get_secret_value()
    if tenant.keys_env:
        for number, line in enumerate(_read_variable(owner, tenant.keys_env).splitlines(), 1):
            place = f"{owner}: line {number} of its keys_env"
            for entry in _parse_line(place, line, _VARIABLE_LINE, "keys between commas"):
                # Docker's --env-file leaves the quotes of KEYS="a,b" in the value.
                yield from ((place, key) for key in entry.split(","))
    if tenant.keys_file:
        for number, line in enumerate(_read_file(owner, tenant.keys_file).splitlines(), 1):
            place = f"{owner}: line {number} of {tenant.keys_file}"
            yield from ((place, key) for key in _parse_line(place, line, _FILE_LINE, "one key"))


def _parse_line(place: str, line: str, form: re.Pattern[str], expected: str) -> list[str]:
    match = form.fullmatch(line)
    entries = re.findall(_KEY, match[1] or "", re.VERBOSE) if match else []
    if not match or any(each[0] not in "\"'" and _NOT_A_KEY.fullmatch(each) for each in entries):
        raise SettingsError(
            f"{place} is not {expected}. Begin a comment with ' #', and put a key that holds "
            "spaces or punctuation in quotes",
            "tenants",
        )
    return [each[1:-1] if each[0] in "\"'" else each for each in entries]


def _read_variable(owner: str, variable: str) -> str:
    if variable in os.environ:
        return os.environ[variable]
    if re.fullmatch(r"[A-Z_]+\d?", variable):
        raise SettingsError(f"{owner} needs the variable {variable}", "tenants")
    # Anything else may be the key itself, given in the wrong setting.
    raise SettingsError(f"{owner} has a keys_env that is no variable's name", "tenants")


def _read_file(owner: str, path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
    # So may a relative path that leads nowhere and has no extension.
    is_path = os.path.lexists(path) or len(path.suffix) in (4, 5) or Path.cwd() not in path.parents
    shown = f", {path}," if is_path else ""
    raise SettingsError(f"{owner} has a keys_file{shown} that cannot be read: {cause}", "tenants")
