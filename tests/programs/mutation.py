"""Inputs that are nearly right, which reach further than random ones."""

import json

from hypothesis import strategies as st

KEYS = "role content type text id name input arguments function tool_calls call_id tool_call_id output tool_use_id parameters properties $ref items enum anyOf required input_schema json_schema schema format".split()
WORDS = "user assistant tool system function function_call function_call_output item_reference reasoning tool_use tool_result text object array message json_schema # fc_lab lab0t1 {}".split()
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text(max_size=4)
    | st.sampled_from(WORDS),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=5)
    ),
    max_leaves=12,
)


def places(value, path=()):
    yield path
    children = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list)
        else ()
    )
    for key, child in children:
        yield from places(child, (*path, key))


def mutated(data, value):
    """The value with one part, at any depth, swapped for something arbitrary."""
    holder = json.loads(json.dumps([value]))
    *parents, last = (0, *data.draw(st.sampled_from(list(places(value)))))
    target = holder
    for key in parents:
        target = target[key]
    target[last] = data.draw(values)
    return holder[0]
