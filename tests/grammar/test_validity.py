"""The check of a value against its schema, by which XML is typed and a strict call is judged."""

from tokensampler.replies.validity import fits


def test_a_multiple_is_judged_by_its_decimals():
    cents = {"multipleOf": 0.01}
    assert all(fits(count / 100, cents) for count in range(-200, 200))
    assert [fits(value, cents) for value in (0.075, 1e-7, 3, "a")] == [False, False, True, True]


def test_a_schema_that_names_its_draft_is_judged_alike():
    draft = {"$schema": "http://json-schema.org/draft-07/schema#"}
    assert fits(0.07, {**draft, "multipleOf": 0.01})
    assert fits("é", {**draft, "pattern": r"^\p{L}$"})  # which Python's own `re` cannot read
    pair = {**draft, "items": [{"type": "integer"}, {"$ref": "#"}]}
    assert [fits(value, pair) for value in ([1, [2]], [1, ["a"]])] == [True, False]
    assert fits(1, {"$schema": "http://[", "type": "integer"})
