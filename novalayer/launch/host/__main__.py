"""The host's entry point. Its one argument is the `Resources`, as JSON."""

import json
import sys

from novalayer.adapter.lean_ray import start_ray


def main(text: str) -> None:
    # Ray comes first, so that its workers start while Flower is imported here.
    wanted = json.loads(text)
    if not wanted["ray_address"]:
        start_ray(wanted["workers"] * wanted["threads"])
    from novalayer.launch.host.serving import serve_runs
    from novalayer.launch.resources import Resources

    serve_runs(Resources.model_validate_json(text))


if __name__ == "__main__":
    main(sys.argv[1])
