"""SIGKILL at any moment of a launcher's life."""

import json
import random
from collections import Counter

import pytest

STORES, KILLS_PER_STORE = 10, 10
PACKET = {"grant": {"execute.process.host": ["setsid", "sleep"]}}
# Each leaves a sleeper in a session of its own. One then ends, and the other never would.
ENDING, ENDLESS = (f"setsid sleep 600 & {last}" for last in ("sleep 0.01", "sleep 600"))


@pytest.mark.slow
def test_a_hundred_kills_leave_stores_that_verify_and_no_survivor(either):
    """`run` fails if any process outlasts its launcher."""
    whole = [either.run(PACKET, "sh", "-c", ENDING) for _ in range(3)]
    assert [ran.returncode for ran in whole] == [0, 0, 0]
    life = sorted(ran.seconds for ran in whole)[1]
    moments, statuses = random.Random(either.tier), Counter()
    for number in range(STORES):
        # A new state folder each time, so that some kills fall while the key and store are made.
        either.env["SANDBOX_STATE_DIR"] = str(either.root / f"state{number}")
        for _ in range(KILLS_PER_STORE):
            script, moment = moments.choice([ENDING, ENDLESS]), moments.uniform(0, 1.2 * life)
            # A launcher that had finished by then was not killed, so it does not count.
            command = ("sh", "-c", script)
            while not (code := either.run(PACKET, *command, kill_after=moment).returncode):
                moment *= 0.8
            assert code == -9
        assert either.run({"grant": {}}, "true").returncode == 0
        verified = either.cli("verify", "--json")
        assert verified.returncode == 0, verified.stdout + verified.stderr
        listed = list(map(json.loads, either.cli("runs", "--json").stdout.splitlines()))
        assert not any(run["live"] for run in listed)
        statuses.update(run["body"]["outcome"]["status"] for run in listed)
    assert statuses.keys() == {"interrupted", "exited"}
    assert not list(either.root.glob("tmp/*/*"))
