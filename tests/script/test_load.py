import json
from decimal import Decimal
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from lab import LabError
from lab.plumbing import bundle, documents
from lab.script import load
from lab.script.schema import json_schema
from tests.kit import chat
from tests.programs.mutation import mutated

RECOVER = (bundle.SCRIPTS / "recover.yaml").read_text()
FULL = {
    "turns": [
        {
            "say": "a",
            "call": [{"f": {"x": 1}}],
            "when": {"output": {"regex": "a"}, "not": {"user": "b"}},
            "else": {"say": "b"},
        },
        {
            "say": {"a": 1},
            "repeat": 2,
            "faults": [{"status": {"code": 418, "times": "always"}}],
            "usage": {"input": 1},
        },
    ],
    "branches": [{"when": {"offers": "f"}, "turns": [{"call": "f"}]}],
    "prices": [1, 0.1, 2],
    "latency": {"first_token": 0},
    "cache": {"min_tokens": 1},
}


def saved(data):
    path = Path("s.yaml")
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return load.load(path)


@pytest.mark.parametrize(
    "data",
    [
        RECOVER.encode("utf-8-sig"),
        RECOVER.encode("utf-16"),
        RECOVER.replace("\n", "\r\n"),
        RECOVER.replace("\n", "\n\n").strip(),
        f"---\n{RECOVER}",
    ],
    ids=["bom", "utf-16", "crlf", "blank-lines", "marker"],
)
def test_a_script_reads_the_same_however_it_was_saved(data):
    assert saved(data).digest == load.load("recover").digest


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("turns:\n  - say: a\n  - sya: b", "line 3: unknown key 'sya'. Did you mean 'say'?"),
        ("turn: []", "line 1: unknown key 'turn'. Did you mean 'turns'?"),
        ("turns:\n  - say: a\n    say: b", "line 3: repeated key 'say', first on line 2"),
        (
            "turns:\n  - say: a\n    faults: [ratelimit]",
            "line 3: unknown name 'ratelimit'. Did you mean 'rate_limit'?",
        ),
        (
            "turns:\n  - say: a\n    faults: [{rate_limit: {retry: 1}}]",
            "Did you mean 'retry_after'?",
        ),
        ("turns:\n  - say: a\n    faults: [{auth: {after: 1}}]", "line 3: auth takes no `after`"),
        ("turns:\n  - say: a\n    faults: [status]", "line 3: give the code"),
        ("turns:\n  - say: a\n    repeat: 0", "line 3: repeat: Expected `int` >= 1"),
        ("turns:\n  - {say: a, repeat: forever}\n  - say: b", "line 3: never reached"),
        ("turns:\n  - say: a\n    when: {output: {regex: '('}}", "line 3: not a valid regex"),
        ("turns:\n  - say: a\n    else: {say: b}", "line 3: `else` needs a `when`"),
        ("turns:\n  - repeat: 2", "line 2: a step needs `say` or `call`"),
        ("turns:\n  - call: {a: {}, b: {}}", "line 2: a call is {name: arguments}"),
        ("turns:\n  - say: a: b", "line 2: not valid YAML"),
        ("turns: [{say: a}]\nprices: nobody", "line 2: no prices are known"),
        ("turns: [{say: a}]\nprices: [1, -1, 1]", "line 2: a price must be"),
        ("turns: [{say: !!python/name:os.system x}]", "tags are not supported"),
        ("turns: [{say: a}]\n---\nturns: []", "line 3: a second YAML document"),
        ("turns:\n\t- say: a", "in '\\t- say: a'"),
        ("# nothing", "it is empty"),
        ("turns:\n  - say: café".encode("latin-1"), "Save it as UTF-8"),
        ("turns: &a [*a]", "has no anchor before it"),
        pytest.param("a: " + "[ " * 140 + "]" * 140, "nested deeper than the limit", id="deep"),
        pytest.param("#" * 9_000_000, "over the limit of 8 MiB", id="large"),
        pytest.param(
            "a0: &a0 [x]\n"
            + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(30)),
            "with aliases expanded",
            id="laughs",
        ),
    ],
)
def test_a_mistake_is_named_with_its_line(text, message):
    with pytest.raises(LabError) as raised:
        saved(text)
    assert str(raised.value).startswith("s.yaml")
    assert message in str(raised.value)


def test_only_jsons_own_literals_are_typed(testbed, url):
    saved(
        "turns:\n  - say: no\n    call: {f: {a: on, b: 010, c: 2026-01-01, d: 1.10, e: true, g: null, h: '1', 5: ~}}"
    )
    testbed.serve("s.yaml")
    message = chat(url).message
    assert message["content"] == "no"
    assert message["tool_calls"][0]["function"]["arguments"] == (
        '{"a":"on","b":"010","c":"2026-01-01","d":1.10,"e":true,"g":null,"h":"1","5":"~"}'
    )


def test_prices_are_three_figures_or_a_models_name():
    assert saved("turns: [{say: a}]\nprices: [0.1, 0, 3]").tariff.prices.input == Decimal("0.1")
    assert saved("turns: [{say: a}]\nprices: gpt-4o").tariff.prices.output == 10


def test_a_script_is_a_folder_or_a_function_too():
    Path("many").mkdir()
    for name in "ba":
        Path(f"many/{name}.yaml").write_text("turns: [{say: a}]")
    Path("mine.py").write_text("def respond(conversation): return 'hi'")
    assert [script.name for script in load.load_all("many")] == ["a", "b"]
    assert load.load("mine.py:respond").function(None) == "hi"
    for source, message in [
        ("mine.py:respnd", "Did you mean 'respond'"),
        ("mine.py", "name the function"),
        ("paln", "Did you mean 'plan'"),
        ("x.yaml", "No such file"),
    ]:
        with pytest.raises(LabError, match=message):
            load.load(source)


@given(data=st.data(), junk=st.text("ab:-[]{}&*!|>'\"#\n\t ?,%@0", max_size=40))
def test_any_file_is_a_script_or_a_named_error(data, junk):
    for text in (json.dumps(mutated(data, FULL)), junk, RECOVER[: len(junk) * 8] + junk):
        try:
            assert saved(text).branches
        except LabError as error:
            assert str(error).startswith("s.yaml")


@given(
    st.dictionaries(
        st.text(max_size=5).filter(lambda key: key != "<<"),
        st.text() | st.sampled_from(["1e5", "null", "010", "no", ""]) | st.integers(),
        min_size=1,
    )
)
def test_what_is_dumped_reads_back(value):
    assert documents.parse(documents.dump(value).encode(), "d").value == value


def test_the_schema_agrees_with_the_loader():
    validator = Draft202012Validator(json_schema())
    for script in [FULL, *(yaml.safe_load(p.read_text()) for p in bundle.SCRIPTS.iterdir())]:
        validator.validate(script)
        assert load.load(script).branches
    for bad in ({"turns": [{"sya": "a"}]}, {"turns": [{"say": "a", "faults": ["ratelimit"]}]}):
        assert not validator.is_valid(bad)
