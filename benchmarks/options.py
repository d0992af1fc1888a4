"""What the command line chose."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")
PEERS = ("llama.cpp", "NumPy", "mlx-lm", "transformers")


@dataclass(frozen=True)
class Options:
    quick: bool = False
    peers: tuple[str, ...] = PEERS
    only: str = ""

    def size(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def select(self, cases: Mapping[str, T]) -> dict[str, T]:
        return {name: case for name, case in cases.items() if self.only.lower() in name.lower()}
