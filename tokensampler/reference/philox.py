"""Philox4x32-10 (Salmon, Moraes, Dror and Shaw, SC11), and the words that a draw takes from it."""

from typing import Any, NamedTuple

MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
ROUNDS = 10
LOW = 0xFFFFFFFF

FIRST_COIN_WORD = 32  # words 0 to 23 belong to the bits of the token id


def philox(counter: tuple[Any, Any, Any, Any], key: tuple[Any, Any]) -> tuple[Any, Any, Any, Any]:
    """Four 32-bit outputs. The 32-bit inputs are Python integers or uint64 arrays."""
    c0, c1, c2, c3 = counter
    k0, k1 = key
    for _ in range(ROUNDS):
        first, second = c0 * MULTIPLIERS[0], c2 * MULTIPLIERS[1]
        c0, c1, c2, c3 = (
            (second >> 32) ^ c1 ^ k0,
            second & LOW,
            (first >> 32) ^ c3 ^ k1,
            first & LOW,
        )
        k0, k1 = (k0 + KEY_STEPS[0]) & LOW, (k1 + KEY_STEPS[1]) & LOW
    return c0, c1, c2, c3


class Key(NamedTuple):
    """All the randomness of one draw."""

    seed: int  # 64 bits
    stream: int  # 32 bits
    position: int  # 64 bits

    def word(self, index: int) -> int:
        """A uniform 64-bit word. Each counter value gives two."""
        counter = (index // 2, self.stream, self.position & LOW, self.position >> 32)
        output = philox(counter, (self.seed & LOW, self.seed >> 32))
        low, high = output[2:] if index % 2 else output[:2]
        return int(high << 32 | low)
