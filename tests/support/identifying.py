"""Made-up tables with cells that would identify a patient."""

import numpy as np

NO_HEADER_CELLS = ("Testperson Zeroth", "1958-07-19", "marker reactive", "63.125", "recurred")


def write_visits(path, site):
    """Write 25 rows for each of 32 patients. Return their family names and postcodes."""
    rng = np.random.default_rng(ord(site))
    names = [f"Test{site}name{first}{second}" for first in "abcdefgh" for second in "wxyz"]
    people = [(name, f"{site}Q{number:02} 7ZX") for number, name in enumerate(names)]
    lines = ["family name,postal code,age,pressure,outcome"]
    for number, (name, code) in enumerate(people):
        for _ in range(25):
            outcome = rng.choice(["no", "yes"])
            lines.append(f"{name},{code},{45 + number},{rng.integers(100, 170)},{outcome}")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n")
    return [cell for person in people for cell in person]


def write_no_header(path):
    """The first patient's cells are `NO_HEADER_CELLS`."""
    rows = [NO_HEADER_CELLS] + [
        (f"Testperson {i}", f"1950-01-{i % 28 + 1:02}", "marker absent", f"{40 + i % 30}.5", label)
        for i, label in enumerate(["recurred", "none"] * 40)
    ]
    path.write_text("".join(",".join(row) + "\n" for row in rows))
    return path
