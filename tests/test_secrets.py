import base64
import contextlib
import json
import random
import socket
import textwrap
from pathlib import Path

import pytest

from lab.provider.scope import Scope, Tracing
from lab.redaction.credentials import masked_command
from tests.kit import AGENT, DIALECTS, Sdk, chat, lab, lines_of, post, said
from tests.upstream import (
    SSE,
    Answer,
    pieces_in,
    recording,
    refusing,
    replaying,
    run_pytest,
    saying,
    served,
    upstream,
)

RANDOM = "Zq7Lm2Xv9Rt4" + "Bn6Kp1Wd8Hs3Jf5Gc0"  # known to be a secret only by where it stands
KEY = "sk-" + RANDOM
LINES = textwrap.wrap(base64.b64encode(random.Random(0).randbytes(140)).decode(), 64)


def armoured(kind, *headers, line_end="\n"):
    return line_end.join([f"-----BEGIN {kind}-----", *headers, *LINES, f"-----END {kind}-----"])


def written():
    return "\n".join(path.read_text() for path in Path().rglob("*") if path.is_file())


def leaks(*texts):
    return pieces_in("\n".join([written(), *texts]), RANDOM)


def ask(scope, text, **more):
    return post(scope.base_url, {"model": "gpt-4o", "messages": [said(text, "user")]}, **more)


@pytest.mark.parametrize(
    ("secret", "headers"), [(KEY, {}), (RANDOM, {"x-api-key": RANDOM})], ids=["shape", "header"]
)
def test_an_error_that_is_clipped_gives_away_no_part_of_a_key(testbed, secret, headers):
    for offset in range(0, 400, 9):
        scope = testbed.serve({"turns": [{"when": {"user": "pear"}, "say": "Yes."}]})
        assert ask(scope, f"{'.' * offset} {secret} {'.' * 400}", headers=headers).status == 400
        assert not leaks(*scope.errors), offset
        assert offset or "[redacted]" in scope.errors[0]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_error_that_an_sdk_raises_holds_no_key(testbed, url, dialect):
    testbed.serve({"turns": [{"when": {"user": "pear"}, "say": "Yes."}]})
    history = {"input" if dialect == "responses" else "messages": [said(f"Use {KEY}", "user")]}
    with pytest.raises(Exception, match="pear") as raised:
        Sdk(url, dialect, **history).ask()
    assert not leaks(str(raised.value))


def test_a_server_that_keeps_no_trace_still_knows_a_requests_key():
    script, lines = {"turns": [{"when": {"user": "pear"}, "say": "Yes."}]}, []
    tracing = Tracing(max_requests=None, report=lines.append)
    with served(Scope.of_scripts([script], tracing=tracing)) as scope:
        ask(scope, f"Use {RANDOM}", headers={"x-api-key": RANDOM})
    assert "Use [redacted]" in lines[0]


@pytest.mark.long
def test_a_swallowed_error_takes_no_part_of_a_key_to_the_output_the_trace_or_junit(
    tmp_path_factory,
):
    folder = tmp_path_factory.mktemp("project")
    (folder / "test_it.py").write_text(
        textwrap.dedent("""
        import contextlib, json, os, urllib.request
        import pytest

        @pytest.mark.parametrize("offset", range(0, 400, 15))
        def test_it(llm, offset):
            script = {"turns": [{"when": {"user": "pear"}, "say": "Yes."}]}
            llm.script(script, trace=f"{os.environ['OUT']}/{offset}.jsonl")
            text = f"{'.' * offset} {os.environ['PLANTED']} {'.' * 400}"
            body = json.dumps({"model": "m", "messages": [{"role": "user", "content": text}]})
            with contextlib.suppress(OSError):
                urllib.request.urlopen(f"{llm.base_url}/chat/completions", body.encode())
        """)
    )
    ran = run_pytest(
        folder, f"--junitxml={Path.cwd()}/j.xml", env={"PLANTED": KEY, "OUT": str(Path.cwd())}
    )
    assert "27 failed" in ran.stdout
    assert "[redacted]" in Path("j.xml").read_text() and "[redacted]" in Path("0.jsonl").read_text()
    assert not leaks(ran.stdout, ran.stderr)


def test_a_replay_miss_gives_away_no_part_of_a_key_wherever_its_diff_is_cut():
    with upstream() as real, recording(real.url) as scope:
        ask(scope, "Hi.")
    with replaying() as scope:
        for offset in range(100, 320, 7):
            ask(scope, f"{'.' * offset} {KEY} {'.' * 400}")
            ask(scope, [{"type": "text", "text": f"{'.' * offset} {KEY} {'.' * 400}"}])
    assert scope.errors and not leaks(*scope.errors)


@pytest.mark.parametrize(
    "rule",
    [
        "pw=(hunter2hunter2|other)",
        "hunter2hunter2",
        r"pw=hunter2hunter2\w*",
        r"(?i)pw=\d+|hunter2hunter2",
        r"hunter2hunter2\s+",
        r"pw=[h]unter2hunter2",
    ],
)
def test_a_rule_that_spells_out_its_secret_is_not_stored(rule):
    with upstream() as real, recording(real.url, redact=[rule]) as scope:
        ask(scope, "Use pw=hunter2hunter2 now.")
    assert "unter2" not in written() + str(scope.warnings)
    assert "is not stored in the trace" in scope.warnings[0]
    with replaying(redact=[rule]) as scope:
        assert ask(scope, "Use pw=hunter2hunter2 now.").status == 200


def test_a_rule_that_is_only_a_label_and_a_pattern_is_stored():
    with upstream() as real, recording(real.url, redact=[r"ACME-\d{8}"]) as scope:
        ask(scope, "ACME-12345678")
    assert (lines_of("t.jsonl")[0]["redact"], scope.warnings) == ([r"ACME-\d{8}"], [])


def test_a_key_in_an_ignore_rule_is_not_stored():
    with upstream() as real, recording(real.url, ignore=[KEY]) as scope:
        assert ask(scope, KEY).status == 200
    assert not leaks()


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        pytest.param(f"\x1b[31m{KEY}\x1b[0m", RANDOM, id="after-a-colour"),
        pytest.param(f"\x1b[1;38;5;196m{KEY}", RANDOM, id="after-a-long-colour"),
        pytest.param(f"/login?next=key%3D{KEY}", RANDOM, id="after-a-url-escape"),
        pytest.param(f"key%253D{KEY}", RANDOM, id="after-a-double-url-escape"),
        pytest.param(repr(f"a\n{KEY}".encode()), RANDOM, id="after-a-written-line-break"),
        pytest.param(
            json.dumps({"a": json.dumps({"b": f"\x1b[0m{KEY}"})}), RANDOM, id="json-in-json"
        ),
        pytest.param(
            armoured(
                "RSA PRIVATE KEY",
                "Proc-Type: 4,ENCRYPTED",
                "DEK-Info: AES-128-CBC," + "0A1B" * 8,
                "",
            ),
            "".join(LINES),
            id="pem-with-headers",
        ),
        pytest.param(
            armoured("PGP PRIVATE KEY BLOCK", "Version: GnuPG v2", ""), "".join(LINES), id="pgp"
        ),
        pytest.param(
            armoured("OPENSSH PRIVATE KEY", line_end="\r\n    12\t"),
            "".join(LINES),
            id="numbered-lines",
        ),
        pytest.param(
            json.dumps({"private_key": armoured("PRIVATE KEY")}), "".join(LINES), id="pem-in-json"
        ),
    ],
)
def test_a_key_is_masked_whatever_stands_around_it(text, secret):
    with upstream(saying(text)) as real, recording(real.url) as scope:
        assert ask(scope, text).message["content"] == text
    assert not pieces_in(written(), secret)
    with replaying() as scope:
        assert "[redacted]" in ask(scope, text).message["content"]


@pytest.mark.parametrize(
    "stream",
    [
        f": signed in as {KEY}\n\n",
        pytest.param(f": signé {KEY}\n\n"),
        pytest.param(f'id: {KEY}\ndata: {{"a": 1}}\n\n'),
        f'data: {{"a": "{KEY}',
    ],
    ids=["comment", "comment-that-is-not-ascii", "field-beside-json", "cut-frame"],
)
def test_a_key_is_masked_in_any_part_of_a_stream(stream):
    with upstream(Answer([stream.encode()], SSE)) as real, recording(real.url) as scope:
        assert ask(scope, "Hi.").data == stream.encode()
    assert not leaks()


@pytest.mark.parametrize("command", ["record", "run"])
@pytest.mark.parametrize(
    "address",
    [
        f"127.0.0.1:{{}}/v1?key={RANDOM}",
        pytest.param(f"me:{RANDOM}@127.0.0.1:{{}}/v1", marks=pytest.mark.long),
    ],
    ids=["query", "password"],
)
def test_a_key_in_the_url_is_masked_when_the_upstream_quotes_it(command, address):
    with upstream(refusing(400, f"{RANDOM} is not valid.")) as real:
        url = f"http://{address.format(real.server_port)}"
        if command == "record":
            ran = lab(
                "record",
                "--upstream",
                url,
                "--trace",
                "t.jsonl",
                "--",
                "sh",
                "-c",
                '"$@" 2>/dev/null',
                "sh",
                *AGENT,
            )
        else:
            ran = lab(
                "run", "Hi.", "--trace", "t.jsonl", env={"LLM_BASE_URL": url, "LLM_MODEL": "m"}
            )
    assert "[redacted] is not valid." in Path("t.jsonl").read_text()
    assert not leaks(ran.stdout, ran.stderr)


@pytest.mark.parametrize(
    "words",
    [
        ["--api-key", KEY],
        [f"--token={RANDOM}"],
        pytest.param([f"postgres://me:{RANDOM}@db/x"], marks=pytest.mark.long),
        pytest.param(["-H", f"Authorization: Bearer {RANDOM}"], marks=pytest.mark.long),
    ],
    ids=["flag", "no-shape", "url", "header"],
)
def test_a_key_on_the_command_line_is_in_none_of_the_audits_reports(words):
    reports = ["--html", "a.html", "--junit", "a.xml", "--json"]
    ran = lab("audit", "--only", "control", *reports, "--", *AGENT, *words)
    assert (ran.returncode, "[redacted]" in Path("a.html").read_text()) == (0, True)
    assert not leaks(ran.stdout, ran.stderr)


def test_the_word_after_a_variable_is_not_taken_for_its_value():
    shown = masked_command(["sh", "-c", f"agent $X_TOKEN input-2024.txt --token {RANDOM}"])
    assert shown == "sh -c 'agent $X_TOKEN input-2024.txt --token [redacted]'"


def test_a_key_that_the_audited_agent_prints_as_it_fails_is_in_no_report():
    agent = ["sh", "-c", 'echo "bad key $2" >&2; exit 1', "sh", "--token", RANDOM]
    ran = lab("audit", "--only", "control", "--html", "a.html", "--junit", "a.xml", "--", *agent)
    assert (ran.returncode, "bad key [redacted]" in Path("a.xml").read_text()) == (3, True)
    assert not leaks(ran.stdout, ran.stderr)


def test_a_bearer_token_of_many_kilobytes_is_passed_on_and_not_kept(caplog):
    token = RANDOM * 400
    with upstream(refusing(401, f"{token} has expired.")) as real, recording(real.url) as scope:
        assert ask(scope, "Hi.", headers={"Authorization": f"Bearer {token}"}).status == 401
    assert real.seen[0].headers["authorization"] == f"Bearer {token}"
    assert not leaks(caplog.text, *scope.errors, *scope.warnings)


@pytest.mark.parametrize(
    "token", [RANDOM * 40_000, RANDOM + "\0"], ids=["over-the-limit", "malformed"]
)
def test_a_header_that_cannot_be_read_is_not_quoted_in_the_log(testbed, url, caplog, token):
    testbed.serve("plan")
    with (
        socket.create_connection(("127.0.0.1", testbed.server.port)) as client,
        contextlib.suppress(ConnectionError),
    ):
        client.sendall(
            f"GET /v1/models HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {token}\r\n\r\n".encode()
        )
        client.recv(20)
    assert chat(url).status == 200
    assert "a request was not valid HTTP" in caplog.text
    assert not leaks(caplog.text)


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "http_proxy"])
@pytest.mark.parametrize("host", ["localhost", "127.0.0.1"])
def test_traffic_for_this_machine_never_goes_to_a_proxy(monkeypatch, variable, host):
    for name in ("NO_PROXY", "no_proxy", "http_proxy"):
        monkeypatch.delenv(name, raising=False)
    with upstream() as proxy, upstream() as real:
        monkeypatch.setenv(variable, proxy.root)
        with recording(real.url.replace("127.0.0.1", host)) as scope:
            ask(scope, "Hi.", headers={"Authorization": f"Bearer {KEY}"})
    assert (proxy.seen, [each.headers["authorization"] for each in real.seen]) == (
        [],
        [f"Bearer {KEY}"],
    )
