"""What the finder of calls holds back, and for how long."""

from tokensampler.replies.finder import CallFinder, CallRules
from tokensampler.replies.formats import FORMATS


def test_text_is_held_only_while_it_may_be_a_call():
    form = FORMATS["hermes"]
    finder = CallFinder(CallRules(form.start, form.end, form, {}))
    pieces = ["a <tool", "s> <tool_call>{", "]</tool_call>", " b"]
    released = ["".join(finder.add(piece)) for piece in pieces]
    assert released == ["a ", "<tools> ", "<tool_call>{]</tool_call>", " b"]
