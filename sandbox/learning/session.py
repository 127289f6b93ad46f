"""One `sandbox learn`: the run, then the packet."""

import json
import os
from dataclasses import replace

from sandbox.base import documents
from sandbox.base.outputs import Output
from sandbox.base.text import printable
from sandbox.errors import Refused
from sandbox.learning import packets
from sandbox.learning.least import least_grant
from sandbox.plan import node
from sandbox.supervisor.admission import Admission, Ceiling
from sandbox.supervisor.foreground import run_here
from sandbox.supervisor.request import Request, Result
from sandbox.supervisor.resources import home_folder


def learn(request: Request, output: str, *, merge: bool, keep_failed: bool) -> tuple[Result, str]:
    """The run's result, and what became of the packet. No packet means the default ceiling."""
    target, earlier = Output(output, "--output", parents=True).prepare(), {}
    if merge and (raw := target.read(documents.MAX_BYTES + 1)) is not None:
        earlier = packets.opened(raw, f"packet {output}")
    if request.packet_path is None:
        unit = os.path.splitext(os.path.basename(output))[0].strip() or "learned"
        request = replace(
            request, packet=packets.default_ceiling(request.project or request.cwd, unit)
        )
    result = run_here(replace(request, learning=True))
    if not (result.plan and result.usage and result.envelope):
        raise Refused(result.refusal)
    if result.usage.gap or result.plan.tier == "node":
        raise Refused(f"no packet was written: {result.usage.gap or 'the node tier cannot trace'}")
    if result.exit_code and not keep_failed:
        return (
            result,
            "the command failed, so no packet was written; --keep-failed writes one anyway",
        )
    grant = least_grant(result.plan, result.usage)
    try:
        packets.refuse_whole_places(grant)
    except Refused as refusal:
        raise Refused(f"no packet was written: {refusal}") from None
    more: packets.Document = {"spawn": True} if result.envelope["body"]["children"] else {}
    programs = (result.plan.setup.program, *result.plan.files.runtime.interpreters)
    if any(map(node.is_node, programs)) and "execute.process.host" not in grant:
        # It was learned without Node's own layer, which refuses more than the kernel does.
        more["node_permission"] = False
    packet = packets.learned(grant, _ceiling(request), earlier, more)
    target.write(json.dumps(packet, indent=2).encode() + b"\n")
    return result, printable(f"wrote {output}: {', '.join(packet['grant']) or 'it needs no grant'}")


def _ceiling(request: Request) -> packets.Document:
    """The packet that the run had, with all that flags added to it."""
    return dict(Admission(request, home_folder(), None, Ceiling()).open().document)
