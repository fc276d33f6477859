"""The simulation process's entry point. Its one argument is the `Resources`, as JSON."""

import gc
import json
import sys
from importlib import import_module

from novalayer.memory import share_one_heap

_SERVING = "novalayer.simulate.on_ray.serving"


def main(text: str) -> None:
    """Start Ray, and serve runs until the launcher ends this process."""
    share_one_heap()  # Each worker's replies arrive in a thread of their own.
    gc.disable()  # Collecting during an import finds nothing, and takes a fifth of its time.
    from novalayer.adapter.ray_startup import start_ray

    # Ray comes first, so that its processes start while Flower is imported here.
    wanted = json.loads(text)
    if not wanted["ray_address"]:
        start_ray(wanted["workers"] * wanted["threads"], lambda: import_module(_SERVING))
    from novalayer.simulate.on_ray.serving import serve_runs
    from novalayer.simulate.resources import Resources

    gc.freeze()  # Collecting old messages then need not walk through every library.
    gc.enable()
    serve_runs(Resources.model_validate_json(text))


if __name__ == "__main__":
    main(sys.argv[1])
