"""What a baseline means for an exploration: which findings are known, and which are fixed."""

import hashlib
from collections.abc import Iterator

import msgspec

from lab.checking.baseline import Baseline, Known
from lab.checking.events import Report
from lab.checking.explore.schedules import is_always_tried, kind_of, persistent
from lab.checking.explore.search import Search, Standing, by_verdict
from lab.checking.findings import Finding
from lab.script import load
from lab.script.schedule import Schedule


def schedules_of(baseline: Baseline) -> list[tuple[Known, Schedule]]:
    """Each known finding's schedule is tried again, also in its persistent form."""
    stored = [
        (e, load.schedule(e.faults, source=f"{baseline.path}:")) for e in baseline.known if e.faults
    ]
    return stored + [(entry, persistent(schedule)) for entry, schedule in stored]


def standing(baseline: Baseline, finding: Finding, schedule: Schedule) -> Standing | None:
    """Two bugs can have one identity, so a fault of a kind that is not listed shows a new one."""
    entry, faults = baseline.entry_for(finding), schedule.injections
    if entry and (len(faults) != 1 or entry.kinds is None or kind_of(faults[0]) in entry.kinds):
        return "known"
    if not is_always_tried(schedule):
        return None  # it only shows whether a known finding is still there
    is_beyond_it = baseline.is_of_format_1 and (
        finding.added_later or any(e.fault.added_later for e in faults)
    )
    return "warn" if is_beyond_it else by_verdict(finding, schedule)


def note(baseline: Baseline, finding: Finding) -> str:
    is_wider = baseline.entry_for(finding) and not finding.is_known
    return "The baseline knows this only for other faults, so it may be another bug." * bool(
        is_wider
    )


def settle(baseline: Baseline, report: Report, search: Search) -> Iterator[str]:
    """Lists the fixed findings in the report, and saves the rest. Gives notices for the user."""
    alone = [run for run in report.tried if len(run.faults) == 1 and is_always_tried(run.schedule)]
    unsure = {kind_of(run.schedule.injections[0]) for run in alone if not run.is_settled}
    unsure |= {kind_of(e) for each in search.not_tried for e in each.injections}
    settled = {kind_of(run.schedule.injections[0]) for run in alone} - unsure
    cleared = [run.faults for run in report.tried if run.is_settled and not run.unfired]
    digest = hashlib.sha256(msgspec.json.encode(search.outline)).hexdigest()[:8]
    found, kept = [*report.findings, *report.warnings], []
    for finding in found:
        entry = baseline.entry_for(finding)
        kinds = set(map(kind_of, load.schedule(finding.shown_by).injections))
        kinds |= set(entry.kinds or ()) - settled if entry else set()
        kept.append(Known.of(finding, sorted(kinds), digest))
    for entry in (each for each in baseline.known if not any(map(each.is_about, found))):
        is_gone = entry.faults in cleared if entry.faults else bool(search.steps)
        is_changed = entry.reference != digest if entry.reference else bool(search.script_gaps)
        if not is_gone or (left := set(entry.kinds or ()) - settled):
            untried = sorted(left) if is_gone else entry.kinds
            kept.append(msgspec.structs.replace(entry, kinds=untried))
        elif is_changed and entry.faults:
            yield f"{entry.name} is no longer found, but the agent's steps or tools have changed"
        else:
            report.fixed.append(entry.name)
    baseline.save(kept)
