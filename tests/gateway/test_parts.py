"""Parts of an HTTP service, at the gateway."""

import json
import socket

import pytest

from sandbox.errors import Refused

READ, SEND = "read.message.tenant", "send.message.world"
PERMITS = {READ: ["GET /repos/**"], SEND: ["POST /send", "POST /repos/*/*/issues"]}
TO_ANA = {"properties": {"to": {"const": "ana"}}, "required": ["to"]}


@pytest.fixture
def api(serve, open_gate):
    def start(grant, port=None):
        site = serve()
        service = {"url": f"http://127.0.0.1:{port or site.port}", "permits": PERMITS}
        return open_gate({"grant": grant}, {"api": service}), site

    return start


def test_only_some_routes_and_only_so_often(api):
    part = {"service": "api", "only": ["GET /repos/acme/shop/**"], "calls": 2}
    gate, site = api({READ: [part]})
    paths = [
        "/repos/acme/other",
        "/repos/acme/shop/../other",
        *["/repos/acme/shop/issues/7?q=x"] * 3,
    ]
    assert [gate.request("GET", path).status for path in paths] == [403, 403, 200, 200, 403]
    assert len(site.seen) == 2
    traffic = gate.close()
    assert [(one.route, one.status, one.count) for one in traffic.calls] == [
        (part["only"][0], "200", 2)
    ]
    fix, used_up = [one.fix for one in traffic.denied]
    assert used_up is None
    gate, _ = api({READ: [part, *fix[READ]]})
    assert [gate.request("GET", path).status for path in (paths[0], "/repos/acme/third")] == [
        200,
        403,
    ]


def test_a_body_must_meet_the_schema_however_the_service_reads_it(api):
    gate, site = api({SEND: [{"service": "api", "only": ["POST /send"], "where": TO_ANA}]})
    good = '{"to": "ana", "text": "&to=eve&", "sum": 1.10}'
    bad = [
        '{"to": "eve"}',
        "to=ana",
        "",
        "[]",
        '{"to": "eve", "to": "ana"}',
        '{"to": "ana", "To": "eve"}',
    ]
    for body in (*bad, good.encode("utf-16-le"), "[" * 100_000):
        assert gate.request("POST", "/send", body).status == 403, body
    assert gate.request("POST", "/send?to=eve", good).status == 403
    form = {"Content-Type": "application/x-www-form-urlencoded", "Content-Encoding": "gzip"}
    assert gate.request("POST", "/send", good, form).status == 200
    [seen] = site.seen
    assert (seen.body.decode(), seen.headers["Content-Type"]) == (good, "application/json")
    assert "Content-Encoding" not in seen.headers and "eve" not in repr(gate.close())


def test_parts_are_alternatives_with_calls_of_their_own(api):
    to_bo = json.loads(json.dumps(TO_ANA).replace("ana", "bo"))
    gate, _ = api(
        {SEND: [{"service": "api", "where": where, "calls": 1} for where in (TO_ANA, to_bo)]}
    )
    statuses = [
        gate.request("POST", "/send", {"to": to}).status for to in ("bo", "bo", "ana", "ana")
    ]
    assert statuses == [200, 403, 200, 403]


def test_a_call_that_never_left_is_not_counted(api):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        gate, _ = api({SEND: [{"service": "api", "calls": 1}]}, closed.getsockname()[1])
        assert [gate.request("POST", "/send").status for _ in range(2)] == [502, 502]


@pytest.mark.parametrize("route", ["GET /repo/acme", "POST /repos/acme/shop/issues", "read_file"])
def test_a_route_that_the_policy_never_permits_is_refused_at_launch(api, route):
    with pytest.raises(Refused, match="does not permit"):
        api({READ: [{"service": "api", "only": [route]}]})
