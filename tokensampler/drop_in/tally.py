"""How many tokens make_sampler's samplers have drawn, which `tokensampler run` reports."""

import collections
import threading


class Tally:
    def __init__(self) -> None:
        self.is_on = False
        self._by_backend: collections.Counter[str] = collections.Counter()
        self._lock = threading.Lock()

    def add(self, backend: str, tokens: int) -> None:
        with self._lock:
            self._by_backend[backend] += tokens

    def __str__(self) -> str:
        with self._lock:
            counts = self._by_backend.most_common()
        parts = [f"{n:,} token{'' if n == 1 else 's'} on the {name} back end" for name, n in counts]
        if not parts:
            return "never used: the program drew no token through make_sampler"
        return f"drew {' and '.join(parts)}"


TALLY = Tally()
