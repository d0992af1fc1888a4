"""The check of a value against its schema, by which XML is typed and a strict call is judged."""

from tokensampler.replies.validity import fits


def test_a_multiple_is_judged_by_its_decimals():
    cents = {"multipleOf": 0.01}
    assert all(fits(count / 100, cents) for count in range(-200, 200))
    assert [fits(value, cents) for value in (0.075, 1e-7, 3, "a")] == [False, False, True, True]
