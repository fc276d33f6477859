"""Commands as a person types them."""

import shlex


def typed(*words: object) -> str:
    return shlex.join(map(str, words))
