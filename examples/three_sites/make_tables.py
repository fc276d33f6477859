"""Writes scikit-learn's breast-cancer table (Wisconsin, 1995) as the files of three clinics.

Each clinic saves its file in its own way, and they see tumours of different sizes.
"""

import csv
import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_breast_cancer


def main(folder: Path) -> None:
    data = load_breast_cancer()
    size = data.data[:, 0] + np.random.default_rng(0).normal(0, 3, len(data.target))
    shares = np.array_split(np.argsort(size), 3)
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in zip(("north", "east", "south"), shares, strict=True):
        table = [["patient_id", *data.feature_names, "diagnosis"]]
        table += [
            [f"P{i}", *map(str, data.data[i]), data.target_names[data.target[i]]] for i in rows
        ]
        if name == "east":
            table = [[cell.replace(".", ",").upper() for cell in row] for row in table]
        if name == "south":
            table = [["Biopsies, 1995"], [], *(row[::-1] for row in table)]
        with (folder / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file, delimiter=";" if name == "east" else ",").writerows(table)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
