import json

import pytest

from sandbox.batch import jobs
from sandbox.errors import Refused
from tests.batch.batches import job, write_batch

LINES = [json.dumps(job(f"echo é\u2028{n}"), ensure_ascii=False) for n in range(2)]
GOOD = '{"packet": {"grant": {}}, "command": ["true"]'


def read(tmp_path, content):
    (path := tmp_path / "jobs").write_bytes(content)
    return jobs.from_file(str(path))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("between", ["\n", "\r\n", "\r", " \n\n\t", "\n\ufeff"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, between):
    found = read(tmp_path, between.join(LINES).encode(encoding))
    assert [one.command[2] for one in found] == ["echo é\u20280", "echo é\u20281"]
    assert [one.key for one in found] == [
        one.key for one in jobs.from_objects(map(json.loads, LINES))
    ]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "lists no job"),
        (f"[{GOOD}}}]", "on a line of its own"),
        (f"{GOOD}}}\n\n{GOOD},}}", "line 3: not valid JSON at column"),
        (f'{GOOD}, "Retry": true}}', "did you mean 'retry'"),
        (f'{GOOD}, "retry": "false"}}', "line 1: retry"),
        (f'{GOOD}, "id": "../x"}}', "line 1: id"),
        (f'{GOOD}, "id": 7}}\n{GOOD}, "id": "7"}}', "line 2: id: 7 is also"),
        ('{"packet": {}, "command": "make test"}', "give a list of strings"),
        ('{"packet": {}, "command": ["a\\u0000"]}', "NUL"),
        ('{"command": ["true"]}', "packet: this key is required"),
        ('{"packet": "/no/such.json", "command": ["true"]}', "line 1: packet: cannot read /no/"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(tmp_path, text, said):
    with pytest.raises(Refused, match=said):
        read(tmp_path, text.encode())


def test_too_many_jobs_are_refused_before_any_is_read(tmp_path):
    with pytest.raises(Refused, match="limit of 100,000 jobs"):
        read(tmp_path, b"{}\n" * 100_001)


def test_nothing_runs_if_any_line_is_bad(world):
    write_batch(world, [job("touch made"), {"packet": {}}])
    done = world.cli("batch", "jobs.jsonl")
    assert (done.returncode, done.stdout) == (2, "") and "line 2: command" in done.stderr
    assert not (world.project / "made").exists()
