"""Images that a chat gives by URL are fetched once, so that every rank reads the same bytes."""

import base64
import functools
import urllib.request

from tokensampler.server.side import Turns
from tokensampler.server.worker import in_process

_SECONDS = 30  # for all images of a request
_turns = Turns(16)


def as_data_urls(urls: list[str], most_bytes: int) -> list[str]:
    """In a process, as nothing else ends a wait for a name or for a trickle of headers."""
    with _turns.taken():
        return in_process(functools.partial(_fetched, urls, most_bytes), seconds=_SECONDS)


def _fetched(urls: list[str], most_bytes: int) -> list[str]:
    inlined, left = [], most_bytes
    for url in urls:
        with urllib.request.urlopen(url) as response:
            data, kind = response.read(left + 1), response.headers.get_content_type()
        if (left := left - len(data)) < 0:
            raise ValueError(f"its images must hold at most {most_bytes:,} bytes")
        inlined.append(f"data:{kind};base64,{base64.b64encode(data).decode()}")
    return inlined
