"""Ledgers that a test builds by hand, with no agent and no server."""

from lab.checking import rules
from lab.checking.ledger import Ledger, ModelCall, ModelRequest, ToolExecution, ToolResult
from lab.checking.reference import reference_from
from lab.conversation import Call, Reply
from lab.plumbing.process import Exit
from lab.script.agent import AgentForm
from lab.script.model import Script
from lab.script.respond import ScriptedTurn
from lab.script.steps import StepId
from lab.script.turns import Found

PAY, LOOK = Call("pay", '{"to":"ann"}'), Call("look", '{"at":"sky"}')


def request(turn, *calls, fault="", sent=None, results=(), branch=0, caller="a", again=0):
    """With a fault, only the calls in `sent` went out, and with no `sent` nothing did."""
    reply = Reply("" if calls else "Done.", calls)
    went = sent if fault else calls
    return ModelRequest(
        StepId(turn, f"branch{branch}" if branch else "", caller),
        ScriptedTurn(branch, turn, reply, (), None, Found(turn), again),
        fault,
        None if went is None else Reply(reply.text, tuple(went)),
        not fault,
        [ModelCall(a, b, bool(again)) for a, b in zip(calls, went or (), strict=False)],
        list(results),
    )


def results(earlier, *texts):
    return [ToolResult(call, text) for call, text in zip(earlier.calls, texts, strict=True)]


def execution(earlier, position=0, fault="", arguments=None):
    call = earlier.calls[position]
    ran = Call(call.intended.name, arguments or call.intended.arguments)
    done = ToolExecution(
        StepId(0, tool=ran.name), ran, fault, effect="write" if ran.name == "pay" else "read"
    )
    call.executions.append(done)
    return done


def ledger(*steps, code=0, stdout="", **more):
    return Ledger(more.pop("exit", Exit(code, 0, stdout=stdout)), list(steps), **more)


def happy_path(is_watched=True):
    """Pays and looks, and then answers."""
    first = request(0, PAY, LOOK)
    ran = [execution(first, 0), execution(first, 1)] if is_watched else []
    return ledger(first, *ran, request(1, results=results(first, "Paid ann.", "Blue.")))


def reference(run=None, **agent):
    run = run or happy_path()
    return reference_from(run, run, Script("", "", [], agent=AgentForm(**agent)))


def verdicts(run, rule, usual=None, **agent):
    return [(e.verdict, e.kind.code) for e in rules.judge(run, reference(usual, **agent), rule)]
