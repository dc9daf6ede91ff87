import pytest

from lab.plumbing.prefixes import PrefixCache, common_start, identical_start


@pytest.mark.parametrize("length", [0, 1, 2, 256, 257, 258, 600])
def test_the_common_start_ends_at_the_first_difference(length):
    items = list(range(length))
    assert common_start(items, [*items, "more"]) == length
    assert common_start([*items, "more"], items) == length
    for at in range(length):
        assert common_start(items, [*items[:at], "other", *items[at + 1 :]]) == at


def test_only_what_follows_the_common_start_is_computed():
    computed = []

    def upper(items):
        computed.append(items)
        return items.upper()

    cache = PrefixCache(upper)
    results = [cache.results(items) for items in ("ab", "abcd", "axc", "a")]
    assert results == [list("AB"), list("ABCD"), list("AXC"), list("A")]
    assert computed == ["ab", "cd", "xc", ""]


def test_by_identity_one_is_not_taken_for_true():
    cache = PrefixCache(lambda items: map(repr, items), identical_start)
    cache.results([1])
    assert cache.results([True]) == ["True"]
