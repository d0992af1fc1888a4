"""Structured output: JSON schemas, regular expressions, choices and Lark grammars."""

from tokensampler.extras import needs_extra as _needs_extra

with _needs_extra("grammar"):
    from tokensampler.grammar.grammar import Grammar

__all__ = ["Grammar"]
