"""loramux on Ray Serve. `loramux_serve:build_app` is the application's import path.

`app.py` joins three deployments: `ingress.py` answers HTTP, `router.py` decides where requests run,
and each `replica.py` starts one `shard.py` actor for each GPU. They are thin wrappers around
classes of `loramux`, which know nothing of Ray. `cli/` is the `loramux` command.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from loramux_serve.app import build_app
    from loramux_serve.proxy import proxy_middleware

__all__ = ["build_app", "proxy_middleware"]

APP_NAME = "loramux"


def __getattr__(name: str) -> object:
    # Importing Ray takes a second that the command line's clients should not pay.
    if name == "build_app":
        from loramux_serve.app import build_app

        return build_app
    if name == "proxy_middleware":
        from loramux_serve.proxy import proxy_middleware

        return proxy_middleware
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
