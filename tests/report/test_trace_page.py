"""The page of `lab show --html`, in a browser."""

import contextlib
import http.client
import json
import re
from pathlib import Path

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from lab.provider.scope import Scope, Tracing
from lab.report import pages
from lab.report.timeline import Timeline
from lab.trace.format import events, files
from lab.trace.format.exchanges import Trace
from tests.kit import ROOT, USER, Sdk, chat, lab, post, result, said

PLANTED = "</script></pre><img src=x onerror=window.hit=1><script>window.hit=1</script><!--"
REFUND = [{"call": {"refund": {"order": 1}}}, {"say": "Done."}]
STORED = ROOT / "tests" / "stored"
EVERY_EVENT = STORED / "format-1" / "traces" / "every-event.jsonl"


@pytest.fixture
def show(visit):
    def open_trace(trace, anchor=""):
        trace = files.read(trace) if isinstance(trace, Path) else trace
        return visit(pages.trace_page(trace), anchor)

    return open_trace


def colour(locator):
    return locator.evaluate("each => getComputedStyle(each).color")


def use_tool(url, name):
    params = {"name": name, "arguments": {"order": 1}}
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    post(url.removesuffix("/v1"), call, "mcp")


def opened(sent):
    sent.locator("summary").click()
    expect(sent.locator("pre")).not_to_be_empty()
    return sent.locator("pre")


@pytest.mark.long
def test_a_trace_of_400_turns_shows_exactly_what_was_sent(visit, testbed, url):
    turns = [
        {"say": PLANTED, "call": {"read_file": {"path": PLANTED}}, "faults": "server_error"},
        {"call": "list_files", "repeat": 398},
        {"say": PLANTED},
    ]
    scope = testbed.serve({"turns": turns})
    lab("run", PLANTED, "--max-turns", 400, "--trace", "t.jsonl", env={"LLM_BASE_URL": url})
    assert lab("show", "t.jsonl", "--html", "t.html").returncode == 0
    assert Path("t.html").stat().st_size < 1_000_000

    page = visit(Path("t.html").read_text())
    expect(page.locator("h1")).to_have_text("completed")
    expect(page.locator(".notable")).to_contain_text("server_error")
    last = page.locator(".row").last
    for summary in last.locator("summary").all():
        summary.focus()
        page.keyboard.press("Enter")
    sent = last.locator(".sent pre")
    expect(sent).to_contain_text("messages")
    assert json.loads(sent.text_content()) == list(scope.trace().exchanges.values())[-1].body


@pytest.mark.long
@pytest.mark.parametrize("dialect", ["chat", "responses", "messages", "gemini", "converse"])
def test_each_dialect_shows_its_turns_and_its_exact_requests(show, dialect):
    trace = files.read(STORED / "format-2" / f"{dialect}.jsonl")
    page = show(trace)
    expect(page.locator(".turn")).to_have_text(["0", "1"])
    expect(page.locator("#turn-0 .fields")).to_contain_text("café.txt")
    expect(page.locator("#turn-1 .name")).to_contain_text(["read_file", "server_error"])
    sent = [json.loads(opened(each).text_content()) for each in page.locator(".sent").all()]
    assert sent == [each.body for each in trace.exchanges.values()]


@pytest.mark.parametrize(
    ("name", "badges"),
    [
        ("destructive", ["needs approval"]),
        ("destructive-approved", ["resumed", "approved", "delete_file ran"]),
        ("destructive-rejected", ["resumed", "rejected"]),
    ],
)
def test_a_badge_tells_what_became_of_a_call(show, name, badges):
    page = show(ROOT / "traces" / f"{name}.jsonl")
    expect(page.locator(".row .badge")).to_have_text(badges)


@pytest.mark.long
def test_checks_differ_by_outcome_and_show_their_output(show):
    results = [
        events.CheckResult("lint", "passed", 0, ""),
        events.CheckResult("test", "failed", 1, "1 failed"),
        events.CheckResult("slow", "inconclusive", None, "no such\ncommand"),
    ]
    changed = [
        replace(each, results=results) if isinstance(each, events.Check) else each
        for each in files.read(EVERY_EVENT).events
    ]
    row = show(Trace(changed), "#turn-5").locator("#turn-5")
    expect(row.locator(".badge")).to_have_text([f"check {each.outcome}" for each in results])
    assert len(set(map(colour, row.locator(".badge").all()))) == 3
    assert "no such\ncommand" in row.inner_text()


def test_concurrent_requests_are_conversations_with_their_own_replies(show, testbed, url):
    scope = testbed.serve(lambda conversation: f"About {conversation.output}")
    for topic in ("ants", "bees", "cats"):
        chat(url, said(topic, "user"))
    chat(url, said("bees", "user"), said("About bees"), said("honey", "user"))
    header, a, to_a, b, to_b, c, to_c, *rest = scope.trace().events
    sections = show(Trace([header, a, b, c, to_c, to_a, to_b, *rest])).locator("section")
    assert [each.locator(".text").all_inner_texts() for each in sections.all()] == [
        ["ants", "About ants"],
        ["bees", "About bees", "honey", "About honey"],
        ["cats", "About cats"],
    ]


def test_a_chart_numbers_turns_as_the_rows_do_beside_a_sub_agent(show):
    page = show(EVERY_EVENT, "#turn-1")
    bars = page.locator("#c1 rect title").all_text_contents()
    rows = page.locator("#c1 .row").all()
    assert bars == [
        f"turn {row.locator('.turn').inner_text()}: {row.locator('.spent').inner_text().split()[0]}"
        for row in rows
    ]
    page.get_by_role("link", name="Sub-agent r0.1").click()
    expect(page.locator("section:target")).to_contain_text("They are short.")


def test_other_requests_that_succeeded_are_no_errors(show):
    page = show(STORED / "format-2" / "other-routes.jsonl")
    expect(page.locator("#other .row", has_text="embeddings")).to_contain_text("HTTP 200")
    expect(page.locator(".badge, .bad")).to_have_count(0)


@pytest.mark.parametrize(
    ("fault", "badge", "words"),
    [
        ("disconnect", "no answer", "the connection closed with no answer"),
        ("error_200", "error", "an error inside an HTTP 200"),
        ("bad_json", "not a reply", '{"id":'),
        ("stream_abort", "broken off", "the connection broke"),
        ("empty", "an empty reply", "an empty reply"),
    ],
)
def test_a_failure_is_named_for_what_it_was(show, testbed, url, fault, badge, words):
    scope = testbed.serve({"turns": [{"say": "Hello.", "faults": fault}]})
    with contextlib.suppress(http.client.HTTPException, ConnectionError):
        chat(url)
    page = show(scope.trace())
    expect(page.locator(".badge")).to_have_text([badge, f"fault: {fault}"])
    expect(page.locator(".row .entries")).to_contain_text(words)


def test_a_body_that_is_not_json_is_shown_as_it_was(show, testbed, url):
    scope = testbed.serve("plan")
    post(url, b"model=gpt-4o&q=1")
    page = show(scope.trace())
    expect(page.locator(".row .code").first).to_have_text("model=gpt-4o&q=1")
    expect(page.locator(".sent")).to_have_count(0)


@pytest.mark.parametrize(
    ("prices", "why"),
    [
        ({}, "the lab's default prices"),
        ({"prices": "by_model"}, "no prices are known for 'nobody-1'"),
        ({"prices": [1, 1, 3]}, None),
    ],
)
def test_a_cost_looks_exact_only_if_its_prices_are_known(show, testbed, url, prices, why):
    scope = testbed.serve({"turns": [{"say": "Hello."}], **prices})
    chat(url, model="nobody-1")
    page = show(scope.trace())
    for cost in (page.locator(".figures dd").first, page.locator(".spent")):
        assert ("≈" in cost.inner_text()) == bool(why)
    expect(page.locator("main")).to_contain_text(why or "Hello.")


def test_the_end_of_a_long_cut_off_reply_can_be_read(show, testbed, url):
    text = "word " * 2000 + "and the last"
    scope = testbed.serve({"turns": [{"say": text, "finish": "length"}]})
    sent = chat(url).message["content"]
    page = show(scope.trace())
    reply = page.locator("dt:text-is('reply') + dd")
    assert reply.inner_text().endswith(sent[-100:])
    expect(page.locator(".badge")).to_have_text("cut off")
    reply.locator("summary").click()
    assert "".join(reply.locator(".text").all_text_contents()) == sent


@pytest.mark.parametrize(
    ("timed", "wait"), [(True, r"after a wait of \d+\.\d\d s"), (False, "the wait is not known")]
)
def test_retry_after_is_shown_with_the_wait(show, testbed, url, timed, wait):
    script = {"turns": [{"say": "Hello.", "faults": {"rate_limit": {"retry_after": 7}}}]}
    scope = testbed.server.open(Scope.of_scripts([script], tracing=Tracing(timed=timed)))
    assert [chat(url).status for _ in range(2)] == [429, 200]
    row = show(scope.trace()).locator(".row")
    expect(row).to_contain_text("Retry-After: 7")
    expect(row).to_contain_text(re.compile(wait))


def test_the_axis_of_a_cheap_run_is_in_plain_decimals(show, testbed, url):
    turns = [{"call": "list_files", "repeat": 2}, {"say": "Done."}]
    scope = testbed.serve({"turns": turns, "prices": [0.001, 0, 0.001]})
    Sdk(url, "chat").finish()
    chart = show(scope.trace()).get_by_role("img", name="Cost so far")
    labels = chart.locator("text", has_text="$").all()
    assert labels[2:] and all(re.fullmatch(r"\$0(\.\d+)?", each.text_content()) for each in labels)
    assert min(each.bounding_box()["x"] for each in labels) >= chart.bounding_box()["x"]


def test_arabic_with_a_latin_word_runs_from_right_to_left(show, testbed, url):
    scope = testbed.serve({"turns": [{"say": "افتح README الآن"}]})
    chat(url)
    left_edges = """each => [0, each.textContent.length - 1].map(at => {
        const range = new Range();
        range.setStart(each.firstChild, at);
        range.setEnd(each.firstChild, at + 1);
        return range.getBoundingClientRect().left;
    })"""
    page = show(scope.trace())
    for text in (page.locator(".gist"), page.locator(".text").last):
        first, last = text.evaluate(left_edges)
        assert first > last


@pytest.mark.long
def test_a_link_opens_its_turn_and_a_request_opens_at_its_newest_message(show):
    page = show(ROOT / "traces" / "runaway.jsonl", "#turn-7")
    expect(page.locator(".row[open]")).to_have_id("turn-7")
    newest = opened(page.locator("#turn-7 .sent")).locator("mark")
    page.locator("#turn-7 .sent pre").scroll_into_view_if_needed()
    expect(newest).to_contain_text("call_lab0t6p0")
    expect(newest).to_be_in_viewport()
    page.locator("#turn-2 .turn").click()
    expect(page.locator("#turn-2[open]:target")).to_be_visible()
    page.get_by_role("button", name="Open all").click()
    expect(page.locator(".row[open]")).to_have_count(8)


def test_reasoning_arguments_and_results_keep_their_line_breaks(show, testbed, url):
    step = {"think": "First,\nlook.", "call": {"read_file": {"path": f"a\n{PLANTED}"}}}
    scope = testbed.serve({"turns": [step, {"say": "One.\n\nTwo."}]})
    Sdk(url, "messages", thinking={"type": "adaptive"}).finish("x\n  y")
    assert show(scope.trace()).locator(".text").all_inner_texts() == [
        USER["content"],
        "First,\nlook.",
        f"a\n{PLANTED}",
        "x\n  y",
        "One.\n\nTwo.",
    ]


@pytest.mark.parametrize(
    ("is_sent", "shown"), [(True, "Look first."), (False, "the reply does not hold its text")]
)
def test_geminis_signature_is_not_shown_as_more_reasoning(show, testbed, is_sent, shown):
    scope = testbed.serve({"turns": [{"think": "Look first.", "say": "Done."}]})
    body = {
        "contents": [{"role": "user", "parts": [{"text": "Go."}]}],
        "generationConfig": {"thinkingConfig": {"includeThoughts": is_sent}},
    }
    post(scope.root, body, "v1beta/models/gemini-3-flash-preview:generateContent")
    expect(show(scope.trace()).locator("dt:text-is('reasoning') + dd")).to_have_text([shown])


def test_a_bedrock_error_has_the_name_that_its_header_gives(show, testbed):
    scope = testbed.serve({"turns": [{"say": "Done.", "faults": ["rate_limit"]}]})
    body = {"messages": [{"role": "user", "content": [{"text": "Go."}]}]}
    post(scope.root, body, "model/us.amazon.nova-micro-v1:0/converse")
    expect(show(scope.trace()).locator(".entries .bad")).to_have_text(
        "ThrottlingException HTTP 429"
    )


def test_a_long_text_is_folded_between_its_lines(show, testbed, url):
    lines = [f"{'folder/' * 12}agent.py, line {number}" for number in range(1000, 1030)]
    scope = testbed.serve({"turns": [{"say": "\n".join(lines)}]})
    chat(url)
    _, *pieces = show(scope.trace()).locator(".text").all_text_contents()
    assert len(pieces) == 3
    assert [line for piece in pieces for line in piece.splitlines()] == lines


def test_a_badge_is_not_split_over_two_lines(show):
    badges = show(EVERY_EVENT).locator(".notable .badge")
    assert set(badges.evaluate_all("all => all.map(each => each.getClientRects().length)")) == {1}


def test_a_tools_effects_stand_in_the_turn_that_called_it(show, testbed, url):
    tools = {"refund": {"result": "Refunded.", "faults": ["error"]}, "audit": {}}
    scope = testbed.serve({"tools": tools, "turns": REFUND})
    message = chat(url).message
    for name in ("refund", "refund", "refund", "audit"):
        use_tool(url, name)
    chat(url, USER, message, result(message["tool_calls"][0]["id"]))
    page = show(scope.trace())
    expect(page.locator("#turn-0 .badge")).to_have_text(
        ["refund did not run", "fault: error", "refund ran ×2"]
    )
    expect(page.locator("#other .badge")).to_have_text("audit ran")
    expect(page.locator(".tools li").first).to_have_text(
        "refund called 1 time by the model, ran 2 times, failed 1 time"
    )


def test_a_servers_task_and_question_are_shown(show):
    *start, result_event = files.read(ROOT / "traces" / "plan.jsonl").events[:7]
    call = {"run_id": result_event.run_id, "turn": 0, "position": 0, "call_id": "c", "name": "pay"}
    task = events.TaskStarted(task_id="t-1", **call)
    question = events.Question(questions={"q": {"message": "Which card?"}}, **call)
    page = show(Trace([*start, task, question]))
    expect(page.locator("h1")).to_have_text("not stopped")
    expect(page.locator(".badge")).to_have_text(["task", "question"])
    expect(page.locator(".row")).to_contain_text("Which card?")


@pytest.mark.long
def test_long_histories_that_differ_only_far_back_stay_apart(show, testbed, url):
    scope = testbed.serve(lambda _: "Yes.")
    filler = [said("Go on.", "user")] * 300
    histories = [[USER, said(topic, "user"), *filler] for topic in ("ants", "bees", "cats")]
    for history in histories:
        chat(url, *history)
    chat(url, *histories[1], said("Yes."), said("More.", "user"))
    sections = show(scope.trace()).locator("section").all()
    assert [each.locator(".row").count() for each in sections] == [1, 2, 1]


def badges_by_conversation(trace):
    sections = Timeline(trace).sections
    return [[badge for row in each.rows for badge, _ in row.badges] for each in sections]


def test_an_effect_belongs_to_the_twin_that_goes_on_to_send_its_result(testbed, url):
    scope = testbed.serve({"tools": {"refund": {}}, "turns": REFUND})
    chat(url)
    message = chat(url).message
    use_tool(url, "refund")
    chat(url, USER, message, result(message["tool_calls"][0]["id"]))
    assert badges_by_conversation(scope.trace()) == [[], ["refund ran"]]


def test_a_twin_that_has_gone_on_gets_no_later_effect(testbed, url):
    scope = testbed.serve({"tools": {"refund": {}}, "turns": REFUND})
    first, second = (chat(url, said(name, "system"), USER).message for name in "ab")
    for name, message, times in (("a", first, 1), ("b", second, 2)):
        for _ in range(times):
            use_tool(url, "refund")
        chat(url, said(name, "system"), USER, message, result(message["tool_calls"][0]["id"]))
    assert badges_by_conversation(scope.trace()) == [["refund ran"], ["refund ran ×2"]]


@pytest.mark.parametrize("sign", ["it came before the 429 went", "its SDK counts no retry"])
def test_a_429_is_not_put_under_a_twin_that_never_met_it(testbed, url, sign):
    scope = testbed.serve({"turns": [{"say": "Hello.", "faults": "rate_limit"}]})
    assert [chat(url).status for _ in range(3)][:2] == [429, 200]
    header, first, refused, twin, answered, *rest = scope.trace().events
    if "SDK" in sign:
        twin = replace(twin, headers={"x-stainless-retry-count": "0"})
    else:
        refused = replace(refused, seq=answered.seq)
    sections = Timeline(Trace([header, first, refused, twin, answered, *rest])).sections
    assert [[e.request.seq for e in each.rows[0].attempts] for each in sections] == [[3], [1, 5]]


@pytest.mark.long
def test_a_write_that_the_harness_sent_twice_shows_twice(show):
    tools = {"refund": {"faults": ["lost_reply"]}}
    Path("s.yaml").write_text(json.dumps({"tools": tools, "turns": REFUND}))
    ran = lab("run", "Go.", "--script", "s.yaml", "--trace", "t.jsonl", "--json")
    for flags in (["--approve"], ["--settle", "not-done"]):
        lab("resume", json.loads(ran.stdout)["run_id"], *flags)
    page = show(Path("t.jsonl"))
    expect(page.locator(".tools")).to_contain_text("ran 1 time, may have run 1 more time")
    expect(page.locator("#turn-0 .badge", has_text="refund sent again")).to_be_visible()


@pytest.mark.long
def test_attempts_are_counted_on_after_a_resume(show):
    fault = "0:{rate_limit: {times: 4, retry_after: 0}}"
    ran = lab("run", "--script", "plan", "--fault", fault, "--trace", "t.jsonl", "--json")
    lab("resume", json.loads(ran.stdout)["run_id"])
    words = show(Path("t.jsonl")).locator("#turn-0").text_content()
    assert re.findall(r"· attempt (\d+)|attempt \d+ follows", words) == list("2345")
    assert words.count("the first since the resume") == 1


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ({"items": [{"note": "é\n2"}], "ids": [1, 2]}, ["é\n2", "[1,2]"]),
        ("é\n2", ["é\n2"]),
        (["é", "2"], ['["é","2"]']),
    ],
)
def test_a_json_result_is_shown_without_escapes(show, testbed, url, value, shown):
    scope = testbed.serve({"turns": REFUND})
    message = chat(url).message
    chat(url, USER, message, result(message["tool_calls"][0]["id"], json.dumps(value)))
    texts = show(scope.trace()).locator("dt:text-is('result') + dd .text")
    assert texts.all_inner_texts() == shown


def test_the_vectors_of_embeddings_are_left_out(show, testbed, url):
    scope = testbed.serve("plan")
    body = {"model": "text-embedding-3-small", "input": "a", "encoding_format": "base64"}
    assert post(url, body, "embeddings").status == 200
    assert len(show(scope.trace()).locator(".entries").inner_text()) < 300


def test_each_model_is_named_and_so_is_a_change_of_it(show, testbed, url):
    scope = testbed.serve(lambda _: "Yes.")
    chat(url, model="large")
    chat(url, USER, said("Yes."), USER, model="small")
    page = show(scope.trace())
    expect(page.locator("main > p").first).to_contain_text("models large, small")
    expect(page.locator("#turn-1 .badge")).to_have_text("another model")


def test_markup_stays_text_in_every_field_of_a_conversation(show, testbed, url):
    scope = testbed.serve(
        {"turns": [{"say": PLANTED, "call": {PLANTED: {PLANTED: [PLANTED]}}}] * 2}
    )
    opening = said(PLANTED, "system"), said(PLANTED, "user")
    message = chat(url, *opening, model=PLANTED).message
    answer = result(message["tool_calls"][0]["id"], json.dumps({PLANTED: {PLANTED: PLANTED}}))
    chat(url, *opening, message, answer, model=PLANTED + "2")
    page = show(Trace(scope.trace().events, PLANTED))
    for place in ("main > p >> nth=0", ".tools", "#turn-0 .gist", "#turn-1 .fields dt >> nth=0"):
        expect(page.locator(place)).to_contain_text(PLANTED)
