"""Show a worker's device, versions, memory, weight store and sessions.

The token is read from GRADWIRE_TOKEN. An ssh address never starts a worker.
"""

import argparse
import contextlib
import json
from typing import Any

from gradwire._cli.hosting import tls_context
from gradwire._cli.reading import FILE, reporting_bad_values
from gradwire._format.inspection.text import printable, size_text, table_lines


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("address", help='"host:port", "unix:path" or "ssh://[user@]host[:port]"')
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--python", help="over ssh: the python= that the worker was started with")
    parser.add_argument("--device", help="over ssh: the device= that the worker was started with")
    parser.add_argument("--timeout", metavar="SECONDS", type=float, default=10.0)
    parser.add_argument("--authority", help="use TLS, trusting this PEM file", **FILE)


def run(arguments: argparse.Namespace) -> int:
    from gradwire._offload.connecting import Target
    from gradwire._sessions import requests

    tls = tls_context(arguments.authority, is_server=False)
    options: Any = {"timeout": arguments.timeout, "tls": tls}
    target = Target(arguments.address, arguments.python, arguments.device, False, options)
    with reporting_bad_values(), contextlib.closing(target.connect(may_start=False)) as worker:
        status: dict[str, Any] = worker.request(requests.Status())
    print(json.dumps(status, indent=2) if arguments.json else _as_text(status))
    return 0


def _as_text(status: dict[str, Any]) -> str:
    sizes = ("memory", "client_memory", "kept_bytes", "idle_bytes")
    summary = (
        "Process       {process}",
        "Device        {device} ({model})",
        "Versions      gradwire {gradwire}, torch {torch}, Python {python}",
        "Memory        {memory}, of which a client may hold {client_memory}",
        "Weight store  {kept_bytes}, of which no session uses {idle_bytes}",
    )
    facts = status | {key: size_text(status[key]) for key in sizes}
    rows = [
        (
            str(each["number"]),
            each["name"] or "",
            each["client"] if each["is_connected"] else "gone",
            size_text(each["bytes"]),
            "yes" if each["has_trained"] else "no",
        )
        for each in status["sessions"]
    ]
    table = table_lines((">Session", "Name", "Client", ">Memory", "Trained"), rows)
    lines = [printable(each.format(**facts)) for each in summary]
    return "\n".join([*lines, "", *(table or ["No sessions"])])
