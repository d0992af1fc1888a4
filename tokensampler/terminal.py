"""Text from a model or a user, made safe to write to a terminal."""

import re

# Control characters but tab and newline; line separators; marks that reorder the text around
# them; and lone surrogates, which cannot be encoded.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(text: str) -> str:
    """The text with whatever a terminal would act on spelled out as in a Python string.

    It goes character by character, so a stream can be escaped in pieces.
    """
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)
