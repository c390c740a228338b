"""`headrace demo`."""

import time

from headrace.cli.display import say
from headrace.cli.options import Device, Seed

_ROWS, _SESSIONS, _USERS = 200_000, 3000, 1000


def demo(device: Device = None, seed: Seed = 0) -> None:
    """Go from raw logs to predictions on made-up data, for each task. It leaves nothing behind."""
    started = time.monotonic()
    say("This demo uses synthetic logs: its figures say nothing about real data.")
    say("The first run compiles some kernels, and later ones are faster.")
    say()

    from headrace.recipes.demo import run_demo

    run_demo(rows=_ROWS, sessions=_SESSIONS, users=_USERS, device=device, seed=seed)
    say(f"Done in {time.monotonic() - started:.0f} s. On your own data:")
    say("  headrace train ranking logs.csv --label click --out run")
    say("  headrace train next-item events.csv --session session --item item --time time --out run")
    say("  headrace train retrieval events.csv --user user --item item --out run")
    say("  headrace predict run new-logs.csv --out predictions")
    say("  headrace serve run")
