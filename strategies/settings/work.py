"""Local work, written `2`, `2..5` or `a=1,b=4`."""

from functools import lru_cache

from strategies.settings.schema import split_list

WORK_FORM = "a positive whole number (2), a range (2..5) or one number per client (a=1,b=4)"


@lru_cache(maxsize=8)
def parse_work(text: str) -> tuple[int, int] | dict[str, int]:
    """Return the least and the most that any client does, or else each client's amount."""
    if "=" in text:
        pairs = [item.split("=") for item in split_list(text)]
        per_client = {client.strip(): _positive(amount) for client, amount in pairs}
        if len(per_client) != len(pairs):
            raise ValueError("a client is listed twice")
        return per_client
    low, dots, high = text.partition("..")
    least, most = _positive(low), _positive(high if dots else low)
    if least > most:
        raise ValueError("the range is empty")
    return least, most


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
