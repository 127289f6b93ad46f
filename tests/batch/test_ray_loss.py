"""A node dies in the middle of a batch."""

import json
import os
import subprocess
from collections import Counter
from contextlib import closing

import pytest

from tests.batch.batches import PROGRAMS, job, stored, until, write_batch
from tests.batch.cluster import Cluster
from tests.world import World

JOBS = int(os.environ.get("SANDBOX_TEST_JOBS", 1000))
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def test_a_node_that_dies_half_way_loses_no_record_and_no_job_runs_twice(tmp_path):
    """Each start is also written to a file that all nodes share, which is the oracle."""
    (tmp_path / "world").mkdir()
    (tally := tmp_path / "tally").mkdir()
    world, starts = World(tmp_path / "world"), tally / "starts"
    starts.touch()
    grant = PROGRAMS | {"write.file.project": ["out"]}
    grant |= {"read.file.host": [str(tally)], "write.file.host": [str(tally)]}

    def numbered(number):
        # The doomed node's jobs stay once it is marked, so that it dies with live ones.
        doomed = f"test -e {tally}/doomed -a -e /mnt/victim"
        stays = f"if {doomed}; then touch {tally}/{number}; sleep 600; fi"
        script = f"echo {number} >> {starts}; {stays}; echo {number} > out/{number}"
        packet = {"grant": grant | {"read.file.host": [str(tally), "/mnt/victim"]}}
        return job(script, packet | {"outputs": [f"out/{number}"]})

    write_batch(world, jobs := [numbered(number) for number in range(JOBS)])
    with closing(Cluster(world.root)) as cluster:
        nodes = [cluster.add(), cluster.add(), cluster.add(cpus=2)]
        subprocess.run(cluster.on(nodes[2], "touch", "/mnt/victim"), check=True)
        with cluster.submit(world) as process:
            until(lambda: starts.read_text().count("\n") >= JOBS // 2, 900)
            (tally / "doomed").touch()
            until(lambda: len(list(tally.glob("[0-9]*"))) == 2)
            cluster.kill(nodes[2])
            report = json.load(process.stdout)
        lost = sorted(int(path.name) for path in tally.glob("[0-9]*"))
        assert Counter(map(int, starts.read_text().split())) == Counter(range(JOBS))
        unfinished = {
            n: one["status"] for n, one in enumerate(report["jobs"]) if one["status"] != "done"
        }
        assert unfinished == dict.fromkeys(lost, "interrupted")
        assert {one["node"] for one in report["jobs"]} == {*nodes}
        assert f"node {nodes[2]} was lost" in report["warnings"][0]
        records = stored(world)
        assert records.keys() == {one["run"] for one in report["jobs"]} and len(records) == JOBS
        for number, one in enumerate(report["jobs"]):
            status = records[one["run"]]["outcome"]["status"]
            assert status == ("interrupted" if number in lost else "exited")
            assert number in lost or (world.project / f"out/{number}").read_text() == f"{number}\n"
        assert world.cli("verify", timeout=600).returncode == 0
        live = world.cli("runs", "--live", "--json")
        assert (live.returncode, live.stdout) == (0, "")

        jobs[lost[0]]["retry"] = True
        write_batch(world, jobs)
        counts = cluster.batch(world, exits=1)["counts"]
        assert (counts["done"], counts["interrupted"]) == (JOBS - 1, 1)
        assert starts.read_text().split()[JOBS:] == [str(lost[0])]
