import ast
import base64
import builtins
import contextlib
import gzip
import http.client
import importlib.metadata
import io
import json
import os
import re
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time
import tomllib
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp
import brotli
import pytest

from lab import LabError, serve
from lab.plumbing import limits, process
from lab.provider.scope import Scope
from lab.trace.format import files
from tests.kit import (
    AGENT,
    DIALECTS,
    PATHS,
    PLAN_ANSWER,
    ROOT,
    Sdk,
    chat,
    first_request,
    is_running,
    lab,
    post,
    said,
    send,
    started,
    until,
)
from tests.upstream import Answer, recording, refusing, saying, upstream

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

KEY = "dummy-" + "Zq7Lm2Xv9Rt4Bn6Kp1"
COMPRESS = {
    "zstd": zstd.compress,
    "br": brotli.compress,
    "gzip": gzip.compress,
    "deflate": zlib.compress,
}
BACKTRACKS = r"^(a|aa)+$"
ENDLESS = "a" * 80 + "!"
both_commands = pytest.mark.parametrize("command", ["run", "record"])


def reach(command, url, **env):
    """Asks that provider once, from the built-in harness or through the recording proxy."""
    env |= {"LLM_BASE_URL": url, "LLM_MODEL": "gpt-4o", "LLM_API_KEY": KEY, "OPENAI_API_KEY": KEY}
    if command == "run":
        ran = lab("run", "Hi.", "--trace", "t.jsonl", env=env)
    else:
        ran = lab("record", "--upstream", url, "--trace", "t.jsonl", "--", *AGENT, env=env)
    assert "Traceback" not in ran.stderr
    return ran


def basic(login):
    return f"Basic {base64.b64encode(login.encode()).decode()}"


@both_commands
@pytest.mark.parametrize(
    "entry", ["machine 127.0.0.1", pytest.param("default", marks=pytest.mark.long)]
)
def test_a_netrc_entry_leaves_the_key_alone(command, entry):
    Path(".netrc").write_text(f"{entry} login me password other\n")
    Path(".netrc").chmod(0o600)
    with upstream() as real:
        assert reach(command, real.url, HOME=str(Path.cwd())).returncode == 0
    assert real.seen[0].headers["authorization"] == f"Bearer {KEY}"


@both_commands
@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("me:password", "me:password"),
        pytest.param("me:p%40ss%2F", "me:p@ss/", marks=pytest.mark.long),
    ],
)
def test_a_login_in_the_url_is_sent_in_place_of_the_key(command, written, meant):
    with upstream() as real:
        assert reach(command, real.url.replace("//", f"//{written}@")).returncode == 0
    assert real.seen[0].headers["authorization"] == basic(meant)


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    path = tmp_path_factory.mktemp("tls") / "self-signed.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=127.0.0.1"
    subprocess.run(
        [*make.split(), "-keyout", f"{path}.key", "-out", path], check=True, capture_output=True
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path, f"{path}.key")
    return context


@pytest.mark.parametrize("command", [pytest.param("run", marks=pytest.mark.long), "record"])
def test_a_certificate_that_is_not_trusted_is_named_as_the_cause(command, tls):
    with upstream(tls=tls) as real:
        ran = reach(command, real.url)
    assert (bool(ran.returncode), real.seen) == (True, [])
    assert re.search("certificate verify failed: self.signed", ran.stdout + ran.stderr)


def test_https_to_a_plain_server_is_named_as_a_failure_of_tls():
    with upstream() as real, recording(real.url.replace("http:", "https:")) as scope:
        assert "SSL" in chat(scope.base_url).error["message"]


@pytest.fixture
def far_away(monkeypatch):
    """A provider whose name is not this machine's. Every name leads to loopback all the same."""

    async def resolve(self, host, port=0, family=0):
        return [
            {
                "hostname": host,
                "host": "127.0.0.1",
                "port": port,
                "family": socket.AF_INET,
                "proto": 0,
                "flags": 0,
            }
        ]

    monkeypatch.setattr(aiohttp.DefaultResolver, "resolve", resolve)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with upstream(saying("Direct.")) as real:
        yield real.url.replace("127.0.0.1", "provider.test")


def test_a_proxy_is_used_with_its_login_unless_the_host_is_exempt(far_away, monkeypatch):
    with upstream(saying("Proxied.")) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.root.replace("//", "//me:password@"))
        for exempt, text in (("other.test", "Proxied."), ("provider.test", "Direct.")):
            monkeypatch.setenv("NO_PROXY", exempt)
            with recording(far_away) as scope:
                assert chat(scope.base_url).message["content"] == text
    [seen] = proxy.seen
    assert seen.target == f"{far_away}/chat/completions"
    assert seen.headers["proxy-authorization"] == basic("me:password")


def test_a_proxy_that_refuses_a_tunnel_is_named_without_its_password(far_away, monkeypatch):
    with upstream(refusing(407)) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.root.replace("//", "//me:hunter2@"))
        with recording(far_away.replace("http:", "https:")) as scope:
            message = chat(scope.base_url).error["message"]
    assert f"through the proxy {proxy.root}: 407" in message
    assert "hunter2" not in message + Path("t.jsonl").read_text()


def test_every_package_that_the_lab_imports_is_declared():
    def normal(name):
        return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", name)[0]).lower()

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    optional = extras["pytest"] + extras["mcp"] + extras["dask"]
    declared = set(map(normal, project["dependencies"] + optional))
    imported = set()
    for path in (ROOT / "lab").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {each.name.partition(".")[0] for each in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    imported -= {"lab", "looplab_watch", *sys.stdlib_module_names}
    owners = importlib.metadata.packages_distributions()
    assert "yarl" in imported
    assert [
        name for name in imported if declared.isdisjoint(map(normal, owners.get(name, [name])))
    ] == []


@pytest.mark.parametrize("run", [" ", "\n", "a"], ids=["spaces", "line-breaks", "letters"])
def test_a_long_run_of_one_character_is_counted_quickly(testbed, url, run):
    testbed.serve("plan")
    began = time.process_time()
    assert chat(url, said(f"a{run * 200_000}b", "user")).json["usage"]["prompt_tokens"] > 1000
    assert time.process_time() - began < 1


@pytest.mark.parametrize("encoding", COMPRESS)
def test_a_compressed_request_is_read_and_recorded_as_plain(testbed, url, encoding):
    testbed.serve("plan")
    body = first_request("chat")
    packed = {
        "body": COMPRESS[encoding](json.dumps(body).encode()),
        "headers": {"Content-Encoding": encoding},
    }
    assert post(url, **packed).status == 200
    with recording(url) as scope:
        assert post(scope.base_url, **packed).status == 200
    assert files.read(Path("t.jsonl")).exchanges[1].body == body


@pytest.mark.parametrize("encoding", COMPRESS)
def test_a_request_that_does_not_decompress_gets_a_json_error(testbed, url, encoding):
    testbed.serve("plan")
    reply = post(url, b"\xff not compressed" * 9, headers={"Content-Encoding": encoding})
    assert (reply.status, f"content-encoding: {encoding}" in reply.error["message"]) == (400, True)
    assert chat(url).status == 200


def test_a_request_that_does_not_decompress_prints_no_traceback(testbed, caplog):
    testbed.serve("plan")
    with socket.create_connection(("127.0.0.1", testbed.server.port), timeout=30) as client:
        head = (
            "POST /v1/messages HTTP/1.1\r\nHost: a\r\nContent-Encoding: gzip\r\nContent-Length: 9"
        )
        client.sendall(f"{head}\r\n\r\nnot gzip!".encode())
        assert b" 400 " in b"".join(iter(lambda: client.recv(4096), b""))
    assert "Traceback" not in caplog.text


@both_commands
@pytest.mark.parametrize("encoding", ["zstd", "br"])
def test_a_compressed_reply_is_read(command, encoding):
    packed = COMPRESS[encoding](saying("Unpacked.").chunks[0])
    with upstream(Answer([packed[:9], packed[9:]], headers={"Content-Encoding": encoding})) as real:
        ran = reach(command, real.url)
    assert (ran.returncode, "Unpacked." in ran.stdout) == (0, True)
    assert "Unpacked." in Path("t.jsonl").read_text()


@pytest.mark.parametrize("encoding", ["zstd", "br"])
def test_a_reply_that_does_not_decompress_is_a_lab_error(encoding):
    broken = Answer(
        [b"\xff not compressed" * 9], status=500, headers={"Content-Encoding": encoding}
    )
    with (
        upstream(broken) as real,
        recording(real.url) as scope,
        contextlib.suppress(http.client.IncompleteRead),
    ):
        chat(scope.base_url)
    assert f"cannot decode content-encoding: {encoding}" in scope.errors[0]


@pytest.mark.long
@both_commands
def test_a_reply_over_the_limit_names_the_limit(command):
    with upstream(Answer([b"word " * (limits.MIB // 5)] * 70, "text/plain"), refusing(400)) as real:
        env = {"LLM_BASE_URL": real.url, "LLM_MODEL": "gpt-4o"}
        agent = ["--upstream", real.url, "--trace", "t.jsonl", "--", *AGENT]
        ran = lab(command, *(["Hi."] if command == "run" else agent), env=env)
    assert ran.returncode != 0
    assert "the reply is over the limit of 64 MiB" in ran.stdout + ran.stderr


def test_a_small_request_that_unpacks_past_the_limit_names_the_limit(testbed, url):
    testbed.serve("plan")
    reply = post(url, zstd.compress(b" " * 70 * limits.MIB), headers={"Content-Encoding": "zstd"})
    assert (reply.status, "limit of 64 MiB" in reply.error["message"]) == (413, True)


def test_a_client_may_probe_the_server_before_a_sound_run():
    probe = """if True:
        import http.client, os, sys, urllib.parse
        url = urllib.parse.urlsplit(os.environ["OPENAI_BASE_URL"])
        upgrade = {"Connection": "Upgrade", "Upgrade": "websocket"}
        for method, path, headers in (
            ("OPTIONS", "/v1/chat/completions", {}), ("HEAD", "/v1/models", {}), ("HEAD", "/", {}),
            ("GET", "/v1/responses", upgrade),
        ):
            connection = http.client.HTTPConnection(url.netloc)
            connection.request(method, path, headers=headers)
            print(connection.getresponse().status, flush=True)
        os.execv(sys.argv[1], sys.argv[1:])
    """
    ran = lab("exec", "plan", "--strict", "--", sys.executable, "-S", "-c", probe, *AGENT)
    assert (ran.returncode, ran.stdout.splitlines()) == (
        0,
        ["204", "204", "204", "426", PLAN_ANSWER],
    )


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("place", ["unknown", "message", "tool"])
def test_json_nested_past_the_limit_is_refused_wherever_it_is(testbed, url, dialect, place):
    def status_and_text(depth):
        body = json.loads(json.dumps(first_request(dialect)))
        parents = {"message": body.get("messages", body.get("input"))[0], "tool": body["tools"][0]}
        parents.get(place, body)[place] = nested(depth)
        reply = post(url, body, PATHS[dialect])
        return reply.status, b"limit of 128 levels" in reply.data

    testbed.serve("plan")
    assert (status_and_text(200), status_and_text(100)[1]) == ((400, True), False)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_overlapping_servers_end_in_any_order_and_leave_the_variables_as_they_were(
    monkeypatch, order
):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    before, blocks = dict(os.environ), [serve("plan") for _ in order]
    urls = {number: block.__enter__().base_url for number, block in enumerate(blocks)}
    in_force = []
    for number in order:
        in_force.append(os.environ.get("OPENAI_BASE_URL") == urls[max(urls)])
        blocks[number].__exit__(None, None, None)
        del urls[number]
    assert (in_force, dict(os.environ)) == ([True] * 3, before)


def matching(regex, key="user"):
    return {"turns": [{"when": {key: {"regex": regex}}, "say": "Yes.", "else": {"say": "No."}}]}


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(limits, "REGEX_SECONDS", 0.1)


@pytest.mark.parametrize("regex", [r"^(\w+\s?)+$", BACKTRACKS])
def test_a_regex_that_backtracks_gets_an_answer_or_is_given_up(testbed, url, impatient, regex):
    testbed.serve(matching(regex))
    reply = chat(url, said(ENDLESS, "user"))
    assert (
        reply.message["content"] == "No."
        if reply.status == 200
        else reply.error["code"] == "lab_slow_regex"
    )
    assert chat(url, said("aaa", "user")).message["content"] == "Yes."


def test_a_redact_rule_that_backtracks_fails_the_run_and_keeps_its_text_back(impatient):
    with upstream() as real, recording(real.url, redact=[BACKTRACKS]) as scope:
        assert chat(scope.base_url, said(ENDLESS, "user")).status == 200
    assert "a --redact rule took too long" in scope.errors[0]
    assert ENDLESS not in Path("t.jsonl").read_text()


def test_a_regex_that_backtracks_holds_up_no_other_scope(testbed, url, monkeypatch):
    monkeypatch.setattr(limits, "REGEX_SECONDS", 1)
    slow, other = (
        testbed.serve(matching(BACKTRACKS)),
        testbed.server.open(Scope.of_scripts(["plan"]), "other"),
    )
    with ThreadPoolExecutor() as pool:
        held = pool.submit(chat, url, said(ENDLESS, "user"))
        until(lambda: slow.requests)
        assert (chat(other.base_url).status, slow.errors) == (200, [])
        assert held.result().error["code"] == "lab_slow_regex"


def test_a_slow_function_holds_up_no_other_scope(testbed, url):
    entered, released = threading.Event(), threading.Event()

    def slow(conversation):
        entered.set()
        return "Released." if released.wait(10) else "It held up the other scope."

    testbed.serve(slow)
    other = testbed.server.open(Scope.of_scripts([lambda conversation: "Quick."]), "other")
    with ThreadPoolExecutor() as pool:
        held = pool.submit(chat, url)
        entered.wait(10)
        assert chat(other.base_url).message["content"] == "Quick."
        released.set()
        assert held.result().message["content"] == "Released."


@pytest.fixture(params=["slow.yaml", "slow.py:respond"])
def slow_script(request):
    Path("slow.yaml").write_text(json.dumps(matching(BACKTRACKS, "system")))
    Path("slow.py").write_text("import time\ndef respond(conversation): time.sleep(600)")
    return request.param


def test_a_slow_script_does_not_outlast_the_timeout(slow_script):
    ran = lab("exec", slow_script, "--timeout", 0.4, "--", *AGENT, "hang", env={"SYSTEM": ENDLESS})
    assert (ran.returncode, "still running after 0.4 s" in ran.stderr) == (1, True)
    assert "took over" not in ran.stderr


@pytest.mark.long
def test_a_slow_script_does_not_outlast_a_signal(slow_script):
    with started("serve", slow_script, "--port", 0, "--trace", "t.jsonl") as server:
        body = first_request("chat", messages=[said(ENDLESS, "system"), said("Hi.", "user")])
        with contextlib.closing(send(server.stdout.readline().strip(), body)):
            until(lambda: '"request"' in Path("t.jsonl").read_text())
            server.send_signal(signal.SIGTERM)
            assert "1 request, 0 errors" in server.communicate(timeout=10)[1]
        assert server.returncode == 0


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("Fri, 31 Dec 99999 23:59:59 GMT", "asks for a wait"),
        pytest.param("Fri, 31 Dec 9999 23:59:59 -2359", "asks for a wait", marks=pytest.mark.long),
        pytest.param(
            "Fri, 99999999999999999999 Dec 2030 23:59:59 GMT", "Hello.", marks=pytest.mark.long
        ),
        pytest.param("1e999", "Hello.", marks=pytest.mark.long),
    ],
)
def test_an_absurd_retry_after_is_a_pause_or_is_ignored(value, words):
    with upstream(refusing(429, headers={"Retry-After": value}), saying("Hello.")) as real:
        ran = reach("run", real.url)
    assert words in ran.stdout + ran.stderr


@pytest.mark.parametrize("content_type", ["Text/Event-Stream", "TEXT/EVENT-STREAM ; Charset=UTF-8"])
def test_a_streams_content_type_is_understood_in_any_case(testbed, url, content_type):
    testbed.serve({"turns": [{"say": "In pieces."}]})
    stream = post(url, first_request("chat", stream=True)).data
    with upstream(Answer([stream], content_type)) as real:
        with recording(real.url) as scope:
            Sdk(scope.base_url, "chat", stream=True).ask()
        ran = lab("run", "Hi.", "--stream", env={"LLM_BASE_URL": real.url, "LLM_MODEL": "gpt-4o"})
    assert files.read(Path("t.jsonl")).exchanges[1].parsed.reply.text == "In pieces."
    assert (ran.returncode, "In pieces." in ran.stdout) == (0, True)


def test_a_descendant_that_left_the_group_is_ended_where_there_is_no_proc(monkeypatch):
    """psutil stands for the system's own interface: it alone may look in /proc."""

    def hiding_proc(real):
        def call(path=".", *arguments, **more):
            if str(path).startswith("/proc") and not sys._getframe(1).f_globals[
                "__name__"
            ].startswith("psutil"):
                raise FileNotFoundError(path)
            return real(path, *arguments, **more)

        return call

    leave = "import subprocess as s; print(s.Popen(['sleep', '60'], start_new_session=True, stdout=s.DEVNULL, stderr=s.DEVNULL).pid)"
    with monkeypatch.context() as patch:
        for module, name in ((os, "listdir"), (os, "scandir"), (io, "open"), (builtins, "open")):
            patch.setattr(module, name, hiding_proc(getattr(module, name)))
        pid = int(process.run([sys.executable, "-S", "-c", leave], env={}, capture=True).stdout)
    assert until(lambda: not is_running(pid), seconds=5)


def test_windows_is_told_in_one_error_that_no_program_can_be_run(monkeypatch):
    for name in ("SIGKILL", "SIGHUP"):
        monkeypatch.delattr(signal, name)
    for start in (process.interrupt_on_termination, lambda: process.run(["touch", "ran"], env={})):
        with pytest.raises(LabError, match=r"cannot run another program on Windows\. Use WSL"):
            start()
    assert not Path("ran").exists()
    assert "Windows" in (ROOT / "README.md").read_text()


def test_a_script_is_served_and_traced_without_fcntl_as_on_windows():
    program = """if True:
        import sys, urllib.request
        sys.modules["fcntl"] = None
        import lab
        for _ in range(2):  # a new trace, and one that replaces it
            with lab.serve({"turns": [{"say": "Hi."}]}, trace="run.jsonl") as llm:
                body = b'{"model": "m", "input": "Hi."}'
                urllib.request.urlopen(f"{llm.base_url}/responses", body).close()
    """
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (0, "")
    assert "Hi." in Path("run.jsonl").read_text()
