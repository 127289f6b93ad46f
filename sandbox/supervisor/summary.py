"""The few lines that a run leaves on stderr."""

import json

from sandbox.base.text import printable
from sandbox.record.model import Denial, Record

MAX_SHOWN = 3


def summary(record: Record) -> str:
    first = f"{record.unit} ({record.altitude}): needs {_count(record.needs)}, "
    first += f"held {_count(record.held)}, exposure {_count(record.exposure)}"
    first += f", missing {len(record.missing)}" if record.missing else ""
    first += f"; a plain subprocess would hold {_count(record.inherited)}"
    outcome, denied = record.outcome, record.denied or []
    second = outcome.reason or f"exited {outcome.exit_code}"
    second += f"; {record.isolation.tier} tier"
    second += f"; exposed: {', '.join(record.exposure)}" if record.exposure else ""
    lines = [first, f"{second}; record {record.id}"]
    if observed := record.governance.observed:
        lines.append(f"observe mode: the grant was not enforced for {', '.join(observed)}")
    lines += [f"warning: {warning}" for warning in record.warnings[:MAX_SHOWN]]
    # One of each primitive comes first, so that many of one kind do not hide another.
    firsts = list({one.primitive: one for one in reversed(denied)}.values())[::-1]
    shown = (firsts + [one for one in denied if one not in firsts])[: max(MAX_SHOWN, len(firsts))]
    lines += map(_denial, shown)
    if len(denied) > len(shown):
        lines.append(f"and {len(denied) - len(shown)} more denials: `sandbox show {record.id}`")
    return "".join(f"{printable(line)}\n" for line in lines)


def alarms(record: Record) -> str:
    """What is said even with --quiet."""
    lines = [
        f"breach: {one.target} appeared; it belongs to {one.primitive}" for one in record.breaches
    ]
    return "".join(f"sandbox: {printable(line)}\n" for line in lines[:10])


def _denial(denial: Denial) -> str:
    verb = "would deny" if denial.layer == "observe" else "denied"
    by = " (by node_permission)" if denial.layer == "node_permission" else ""
    fixes = [f"grant {json.dumps(denial.fix, ensure_ascii=False)}"] if denial.fix else []
    advice = "; ".join(fixes + ([denial.hint] if denial.hint else []))
    return f"{verb} {denial.primitive} {denial.target}{by}: {advice or 'no grant allows it'}"


def _count(primitives: list[str] | None) -> str:
    return "unknown" if primitives is None else str(len(primitives))
