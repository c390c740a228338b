"""From events to an answered request, by the README's commands. It needs the extra `serve`.

It works in a temporary folder, takes a free port, and stops its own server.
"""

import re
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import ProxyHandler, build_opener

REQUEST = '{"user": 7, "top_k": 3}'


def headrace(arguments):
    print(f"\n$ headrace {arguments}", flush=True)
    return [sys.executable, "-m", "headrace", *arguments.split()]


def address_of(server):
    """The server logs its address just before it listens."""
    for line in server.stderr:
        print(line, end="", flush=True)
        if found := re.search(r"is served at (\S+)\.$", line):
            return found[1]
    sys.exit("The server did not start.")


def post(url, body):
    print(f"\nPOST {url} {body}")
    for _ in range(100):
        try:
            with build_opener(ProxyHandler({})).open(url, body.encode(), timeout=120) as reply:
                return reply.read().decode()
        except OSError as error:
            if not isinstance(getattr(error, "reason", None), ConnectionRefusedError):
                raise
            time.sleep(0.1)
    sys.exit("The server did not open its port.")


started = time.monotonic()
print("The logs are made up, so the metrics say nothing about real data.")
print("The first run compiles some kernels, and later ones are faster.\n", flush=True)
with TemporaryDirectory(prefix="headrace-demo-") as folder:
    subprocess.run(
        [sys.executable, Path(__file__).resolve().with_name("shop_data.py")], cwd=folder, check=True
    )
    for step in (
        "train retrieval events.csv --user user --item item --time time --out shop",
        "evaluate shop next-week.csv --history events.csv",
    ):
        subprocess.run(headrace(step), cwd=folder, check=True)
    serve = headrace("serve shop --history events.csv --port 0")
    with subprocess.Popen(serve, cwd=folder, stderr=subprocess.PIPE, text=True) as server:
        try:
            print(post(f"{address_of(server)}/v1/recommend", REQUEST))
        finally:
            server.terminate()
            server.communicate()
print(f"\nDone in {time.monotonic() - started:.0f} s. The server has stopped, and the files are removed.")
print("To go on with files of your own, see docs/quickstart.md.")
