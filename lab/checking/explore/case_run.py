"""Runs one case. It passes only on evidence that its bug is gone."""

from collections.abc import Iterator

from lab.checking.cases import Case
from lab.checking.events import SearchEvent
from lab.checking.explore import schedules
from lab.checking.explore.search import Search, Standing
from lab.checking.findings import Finding
from lab.script.faults import KILL
from lab.script.schedule import Schedule

# With a tool that the agent lacks, or a branch that is not played, these can no longer be broken.
_NEED_THE_SCRIPT_PLAYED = ("check", "no_effect_twice", "no_broken_call", "results_match_calls")
_RETRIES_INSTEAD = ("no_false_success", "terminates")


class CaseRun:
    def __init__(self, case: Case) -> None:
        self._case = case
        self._schedules = [each for each in case.schedules if each.injections]
        # So that one more retry does not pass for a fix.
        self._persistent = [
            e for e in map(schedules.persistent, self._schedules) if e not in case.schedules
        ]

    def standing(self, finding: Finding, schedule: Schedule) -> Standing:
        """Only what is not `known` keeps the case red."""
        case, rule = self._case, self._case.form.rule
        if case.bug.covers(finding.identity):
            return "fail"
        if any(each.covers(finding.identity) for each in case.form.known):
            return "known"
        # Where no search listed what else a schedule shows, only the bug's near relatives count.
        is_persistent = schedule in self._persistent
        is_listed = schedule in case.schedules or not schedule.injections
        is_listed |= is_persistent and schedules.is_always_tried(schedule)
        is_relative = finding.rule == rule or (rule, finding.rule) == _RETRIES_INSTEAD
        is_another = (is_listed and not case.is_of_format_1) or (
            is_relative and (is_listed or is_persistent)
        )
        return "fail" if is_another else "known"

    def run(self, search: Search, aims_anew: bool) -> Iterator[SearchEvent]:
        """Once the steps have changed, the bug may be at another, so an update `aims_anew`."""
        yield from search.run_reference()
        fitting = [
            e for e in self._schedules + self._persistent if search.steps and not search.misfit(e)
        ]
        yield from search.run_schedules(fitting, shrinks=False)
        names = {each.fault.name for schedule in fitting for each in schedule.injections}
        kills = [each for each in fitting if any(e.fault.name == KILL for e in each.injections)]
        if names and aims_anew:
            singles = schedules.singles(search.script, search.steps, names, KILL in names)
            yield from search.run_schedules([Schedule((each,)) for each in singles])
        # A resume that fails visibly is sound only if it carries on after some other kill.
        for other in schedules.singles(search.script, search.steps, [KILL], True) if kills else ():
            if all(search.runs[each].failed_resume for each in kills if each in search.runs):
                kills.append(Schedule((other,)))
                yield from search.run_schedules(kills[-1:], shrinks=False)
        search.check_resume(kills)

    def changes(self, search: Search) -> list[str]:
        """How the reference run differs from the one that the case holds."""
        case = self._case
        if case.form.reference and search.steps:
            return list(case.form.reference.changes(search.outline))
        if not (case.is_of_format_1 and case.form.rule in _NEED_THE_SCRIPT_PLAYED):
            return []
        return search.script_gaps

    def doubts(self, search: Search) -> Iterator[str]:
        """Why the runs do not show that the bug is gone."""
        rule = self._case.form.rule
        for schedule in self._schedules + self._persistent:
            run, is_own = search.runs.get(schedule), schedule in self._schedules
            if run is None:
                lack = (
                    search.misfit(schedule)
                    if search.steps
                    else "its run with no fault breaks a rule"
                )
                yield lack or "it was stopped before every schedule had run"
                continue
            faults = " ".join(run.faults)
            unsure = [
                e.detail
                for e in run.findings
                if e.verdict == "inconclusive" and e.rule == rule and e.kind.code
            ]
            if is_own and run.lab_error:
                yield f"{faults}: {run.lab_error}"
            elif is_own and run.unfired:
                yield f"the fault {run.unfired[0]} never fired"
            elif reason := "".join(unsure[:1]) or (
                run.inconclusive_reason if is_own and not run.is_settled else ""
            ):
                yield f"the run under {faults} is inconclusive: {reason}"
