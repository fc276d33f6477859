"""The files that commit 93a57af wrote. tests/formats/README.md lists them."""

import re
import shutil

from tests.support.processes import REPOSITORY

# A run reads public-data only when it begins, and may not change that setting.
_OLD_PATH = re.compile(r'(?<!public-data = ")/tmp/study')


def copy_study(parent):
    """Copy them into `parent`, and change the paths in their text files to match."""
    folder = shutil.copytree(REPOSITORY / "tests/formats/93a57af", parent / "study")
    for file in (*folder.rglob("*.toml"), *folder.rglob("*.json")):
        file.write_text(_OLD_PATH.sub(str(folder), file.read_text()))
    return folder
