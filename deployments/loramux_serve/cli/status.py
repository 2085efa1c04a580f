"""`loramux status`."""

import rich
from rich.table import Table

from loramux_serve.cli.client import DEFAULT_URL, ApiKey, AsJson, Client, Url
from loramux_serve.cli.printing import print_json


def status(url: Url = DEFAULT_URL, api_key: ApiKey = None, as_json: AsJson = False) -> None:
    """Show a running server's replicas, pools and queues."""
    state = Client(url, api_key).call("GET", "/v1/status")
    if as_json:
        print_json(state)
        return
    print(
        f"{state['model']}: {'serving' if state['serving'] else 'not serving'}, "
        f"{state['num_adapters']} adapters, {state['num_requests']} requests "
        f"({state['num_queued']} sequences queued), {state['tokens_per_s']:.0f} tokens/s"
    )
    table = Table("replica", "state", "device", "running", "waiting", "adapters", box=None)
    table.add_column("pool: KV, prefixes, adapters, free")
    for replica in state["replicas"]:
        if stalled_s := replica.get("stalled_s"):
            replica["state"] += f", stalled for {stalled_s:.0f} s"
        table.add_row(
            *(
                str(replica[key])
                for key in ("name", "state", "device", "num_running", "num_waiting")
            ),
            str(replica["adapters"]["pool"]),
            " ".join(f"{pages / replica['num_pages']:.0%}" for pages in replica["pages"].values()),
        )
    rich.print(table)
