"""Runs one section of docs/clients.md, and then its variants: `run_recipe SECTION URL MODEL`."""

import os
import re
import sys
from pathlib import Path
from types import ModuleType

from tests.clients import variants

PAGE = Path(__file__).parents[2] / "docs/clients.md"


def read_recipes():
    """The Python of each section that has some, by a name made of its title."""
    recipes = {}
    for section in PAGE.read_text().split("\n## "):
        if code := re.search(r"```python\n(.*?)```", section, re.DOTALL):
            recipes["_".join(re.findall(r"\w+", section.partition("\n")[0].lower()))] = code[1]
    beginning = recipes.pop(next(iter(recipes)))
    return beginning, recipes


def stay_on_this_machine(event, arguments):
    """A client that reports to its makers ends here, before it has even looked up their name."""
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1"):
        print(f"The client tried to reach {host}", file=sys.stderr, flush=True)
        os._exit(1)


def main(name, url, model):
    sys.addaudithook(stay_on_this_machine)
    beginning, recipes = read_recipes()
    recipe = sys.modules["recipe"] = ModuleType("recipe")
    exec(beginning, vars(recipe))
    recipe.URL, recipe.MODEL = url, model
    exec(recipes[name], vars(recipe))
    for answer in getattr(variants, name)(recipe):
        print(answer)


if __name__ == "__main__":
    main(*sys.argv[1:])
