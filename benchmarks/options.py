"""What the command line chose."""

from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Options:
    quick: bool = False

    def size(self, full: T, quick: T) -> T:
        return quick if self.quick else full
