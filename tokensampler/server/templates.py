"""A chat's prompt, with the request's wishes put in the terms that the model's template knows."""

import contextlib

from tokensampler.server import stock
from tokensampler.server.bodies import ChatBody, Json


def chat_prompt(body: ChatBody, provider: stock.Provider) -> stock.Prompt:
    """A template may refuse an effort or a role, and the request is then served without it."""
    given = body.chat_template_kwargs or {}
    switch: Json = {} if body.thinks is None else {"enable_thinking": body.thinks}
    effort = body.reasoning_effort
    wishes = [switch | {"reasoning_effort": effort}] if isinstance(effort, str) else []

    def render(messages: list[Json], wish: Json) -> stock.Prompt:
        return stock.chat_prompt(provider, messages, body.tools, body.role_mapping, wish | given)

    def knows_developers() -> bool:
        user = {"role": "user", "content": "?"}
        with contextlib.suppress(Exception):
            one, other = (render([{"role": "developer", "content": t}, user], {}) for t in "12")
            return one.ids != other.ids
        return False

    chats = [body.messages]
    if any(each.get("role") == "developer" for each in body.messages) and not knows_developers():
        chats.insert(0, _with_one_system_message(body.messages))
    *first, last = [(messages, wish) for messages in chats for wish in [*wishes, switch]]
    for attempt in first:
        with contextlib.suppress(Exception):
            return render(*attempt)
    return render(*last)


def _with_one_system_message(messages: list[Json]) -> list[Json]:
    """Many templates read a system message only at the start, so all instructions go there."""
    texts: list[str] = []
    others: list[Json] = []
    for message in messages:
        if message.get("role") == "developer" or (message.get("role") == "system" and not others):
            content = message.get("content") or ""
            parts = [{"text": content}] if isinstance(content, str) else content
            texts.append("".join(part.get("text", "") for part in parts))
        else:
            others.append(message)
    return [{"role": "system", "content": "\n\n".join(texts)}, *others]
