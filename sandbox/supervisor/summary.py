"""The few lines that a run leaves on stderr."""

import threading

from sandbox.base.text import printable, printable_json
from sandbox.record.model import Denial, Record

MAX_SHOWN = 3
MAX_KEPT_BELOW = 1000
_SHORT = 12


class DeniedBelow:
    """What the runs below one run were denied, each with the first run that was."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._first: dict[tuple[str, str], tuple[Denial, str]] = {}

    def add(self, record: Record) -> None:
        with self._lock:
            for denial in record.denied or ():
                if len(self._first) < MAX_KEPT_BELOW:
                    place = f" in nested run {record.unit}"
                    self._first.setdefault((denial.primitive, denial.target), (denial, place))

    def listed(self) -> list[tuple[Denial, str]]:
        with self._lock:
            return list(self._first.values())


def summary(record: Record, below: DeniedBelow | None = None) -> str:
    first = f"{record.unit} ({record.altitude}): needs {_count(record.needs)}, "
    first += f"held {_count(record.held)}, exposure {_count(record.exposure)}"
    first += f", missing {len(record.missing)}" if record.missing else ""
    first += f"; a plain subprocess would hold {_count(record.inherited)}"
    outcome = record.outcome
    second = outcome.reason or f"exited {outcome.exit_code}"
    second += f"; {record.isolation.tier} tier"
    second += f"; exposed: {', '.join(record.exposure)}" if record.exposure else ""
    lines = [first, f"{second}; record {record.id}"]
    if stage := record.stage:
        held = "" if stage.changes is None else f" holds {stage.changes:,} change"
        held += "s" * (stage.changes not in (None, 1))
        lines.append(f"stage {stage.name}{held}: `sandbox stage show {stage.name}`")
    if observed := record.governance.observed:
        lines.append(f"observe mode: the grant was not enforced for {', '.join(observed)}")
    if active := record.governance.active_policy:
        policy = (record.digests.policy or "")[:_SHORT]
        lines.append(f"under policy {policy}, not the active one ({active[:_SHORT]})")
    lines += [f"warning: {warning}" for warning in record.warnings[:MAX_SHOWN]]
    lines += _denials([(denial, "") for denial in record.denied or ()], "", record.id)
    lines += _denials(below.listed() if below else [], " in nested runs", record.id)
    return "".join(f"{printable(line)}\n" for line in lines)


def alarms(record: Record) -> str:
    """What is said even with --quiet."""
    lines = [
        f"breach: {one.target} appeared; it belongs to {one.primitive}" for one in record.breaches
    ]
    return "".join(f"sandbox: {printable(line)}\n" for line in lines[:10])


def _denials(denied: list[tuple[Denial, str]], where: str, run_id: str) -> list[str]:
    # One of each primitive comes first, so that many of one kind do not hide another.
    firsts = list({one[0].primitive: one for one in reversed(denied)}.values())[::-1]
    shown = (firsts + [one for one in denied if one not in firsts])[: max(MAX_SHOWN, len(firsts))]
    lines = [_denial(*one) for one in shown]
    if more := len(denied) - len(shown):
        lines.append(f"and {more} more denials{where}: `sandbox show {run_id}`")
    return lines


def _denial(denial: Denial, place: str) -> str:
    verb = "would deny" if denial.layer == "observe" else "denied"
    by = " (by node_permission)" if denial.layer == "node_permission" else ""
    fixes = [f"grant {printable_json(denial.fix)}"] if denial.fix else []
    advice = "; ".join(fixes + ([denial.hint] if denial.hint else [])) or "no grant allows it"
    return f"{verb} {denial.primitive} {denial.target}{by}{place}: {advice}"


def _count(primitives: list[str] | None) -> str:
    return "unknown" if primitives is None else str(len(primitives))
