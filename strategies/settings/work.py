"""Local work, written `2`, `2..5` or `a=1,b=4`."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from strategies.settings.schema import split_list

WORK_FORM = "a positive whole number (2), a range (2..5) or one number per client (a=1,b=4)"


@dataclass(frozen=True)
class Work:
    low: int = 1
    high: int = 1
    per_client: dict[str, int] | None = None

    def amount(self, client: str, rng: np.random.Generator) -> int:
        if self.per_client is not None:
            return self.per_client[client]
        return int(rng.integers(self.low, self.high, endpoint=True))


@lru_cache(maxsize=8)
def parse_work(text: str) -> Work:
    if "=" in text:
        pairs = [item.split("=") for item in split_list(text)]
        per_client = {client.strip(): _positive(amount) for client, amount in pairs}
        if len(per_client) != len(pairs):
            raise ValueError("a client is listed twice")
        return Work(per_client=per_client)
    low, dots, high = text.partition("..")
    work = Work(_positive(low), _positive(high if dots else low))
    if work.low > work.high:
        raise ValueError("the range is empty")
    return work


def checked_work(value: object) -> int | str | None:
    if value is None:
        return None
    text = str(value).strip()
    parse_work(text)
    return int(text) if text.isdigit() else text


def _positive(text: str) -> int:
    if not 1 <= int(text) < 2**31:
        raise ValueError("out of range")
    return int(text)
