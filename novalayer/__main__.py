"""The `novalayer` command."""

import sys

from novalayer.clashes import PACKAGES, check_no_clash


def main() -> None:
    try:
        check_no_clash(*PACKAGES)
    except ImportError as error:
        sys.exit(f"Error: {error}")
    from novalayer.cli.app import run_cli

    run_cli()


if __name__ == "__main__":
    main()
