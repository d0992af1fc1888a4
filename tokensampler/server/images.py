"""Images that a chat gives by URL are fetched once, so that every rank reads the same bytes."""

import base64
import http.client
import time
import urllib.request

from tokensampler.server.bodies import ChatBody

_SECONDS = 30  # for all images of a request


def inline_images(body: ChatBody, most_bytes: int) -> None:
    """Replace each http or https URL with a data URL."""
    left, deadline = most_bytes, time.monotonic() + _SECONDS
    for part, url in body.images():
        if not (isinstance(url, str) and url.startswith(("http://", "https://"))):
            continue
        data = bytearray()
        with (
            body.blaming("messages", (OSError, ValueError, http.client.HTTPException)),
            urllib.request.urlopen(url, timeout=_SECONDS) as response,
        ):
            while True:
                if len(data) > left or time.monotonic() > deadline:
                    limits = f"{most_bytes:,} bytes and {_SECONDS} seconds"
                    raise ValueError(f"its images must load within {limits}")
                if not (chunk := response.read1(1 << 16)):
                    break
                data += chunk
            kind = response.headers.get_content_type()
        left -= len(data)
        inlined = f"data:{kind};base64,{base64.b64encode(data).decode()}"
        part.clear()
        part.update(type="image_url", image_url={"url": inlined})
