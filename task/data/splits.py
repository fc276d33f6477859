"""Deals a data set's samples out to clients.

Each scheme first decides on a table of counts, clients by classes, which is cheap to redraw.
"""

import math

import numpy as np
from numpy.random import Generator

from task.common import SettingsError, Tensor, derive_rng, log

_DIRICHLET_DRAWS = 100
_DIRICHLET_FLOOR = 40


def dirichlet_shares(
    labels: Tensor, clients: int, alpha: float, fewest: int, rng: Generator
) -> tuple[list[Tensor], int]:
    """Repeat PFLlib's draw until every client has enough samples, or else move some to them.

    Return each client's rows, and how many samples were moved.
    """
    _, sizes = np.unique(labels, return_counts=True)
    floor = max(fewest, min(_DIRICHLET_FLOOR, len(labels) // (2 * clients)))
    fair_share = sizes.sum() / clients
    for _ in range(_DIRICHLET_DRAWS):
        counts = np.zeros((clients, len(sizes)), np.int64)
        held = np.zeros(clients, np.int64)
        for label, size in enumerate(sizes):
            # PFLlib draws for all clients, zeroes the full ones and rescales. Drawing only for the
            # others has the same distribution, and cannot give all zeros when alpha is tiny.
            not_full = np.flatnonzero(held < fair_share)
            shares = rng.dirichlet(np.full(len(not_full), alpha))
            edges = np.minimum(np.cumsum(shares)[:-1] * size, size).astype(np.int64)
            counts[not_full, label] = np.diff(edges, prepend=0, append=size)
            held += counts[:, label]
        if held.min() >= floor:
            return _deal(labels, counts, rng), 0
    moved = int(np.maximum(floor - held, 0).sum())
    _top_up(counts, held, floor)
    cause = "No Dirichlet draw gave every client enough samples"
    log.info("%s, so %d were moved from the largest clients to the smallest.", cause, moved)
    return _deal(labels, counts, rng), moved


def _top_up(counts: Tensor, held: Tensor, floor: int) -> None:
    """Raise small clients to `floor` from the largest. `held` is each client's total."""
    for client in np.flatnonzero(held < floor):
        while held[client] < floor:
            donor = held.argmax()
            label = counts[donor].argmax()
            amount = min(floor - held[client], held[donor] - floor, counts[donor, label])
            counts[donor, label] -= amount
            counts[client, label] += amount
            held[donor] -= amount
            held[client] += amount


def few_classes_shares(
    labels: Tensor, clients: int, per_client: int, fewest: int, rng: Generator
) -> list[Tensor]:
    """Give each client `per_client` classes, and each class in equal parts to its holders."""
    _, sizes = np.unique(labels, return_counts=True)
    least = math.ceil(len(sizes) / clients)
    if not least <= per_client <= len(sizes):
        raise SettingsError(
            f"classes-per-client must be from {least} to {len(sizes)}, so that {clients} clients "
            f"can hold all {len(sizes)} classes; got {per_client}."
        )
    counts = np.zeros((clients, len(sizes)), np.int64)
    holders = np.zeros(len(sizes), np.int64)
    for client in range(clients):
        # The classes with the fewest holders so far, with ties broken at random.
        chosen = np.lexsort((rng.random(len(sizes)), holders))[:per_client]
        counts[client, chosen] = 1
        holders[chosen] += 1
    for label, size in enumerate(sizes):
        each, extra = divmod(size, holders[label])
        counts[counts[:, label] > 0, label] = each + (np.arange(holders[label]) < extra)
    if (sizes < holders).any() or counts.sum(axis=1).min() < fewest:
        raise SettingsError(
            f"The smallest class has {sizes.min()} samples, too few to give {clients} clients "
            f"{per_client} classes each. Use fewer clients."
        )
    return _deal(labels, counts, rng)


def _deal(labels: Tensor, counts: Tensor, rng: Generator) -> list[Tensor]:
    owners = np.empty(len(labels), np.min_scalar_type(len(counts)))
    for label, column in zip(np.unique(labels), counts.T, strict=True):
        owners[labels == label] = rng.permutation(np.repeat(np.arange(len(counts)), column))
    return np.split(np.argsort(owners, kind="stable"), counts.sum(axis=1).cumsum()[:-1])


def hold_out(rows: Tensor, fraction: float) -> tuple[Tensor, Tensor]:
    held_out = min(max(round(len(rows) * fraction), 1), len(rows) - 1) if fraction else 0
    return rows[held_out:], rows[:held_out]


def own_split(
    is_test: Tensor | None, rows: Tensor, client: str, seed: int, fraction: float
) -> tuple[Tensor, Tensor]:
    """Divide the `rows` of a client that brings its own data, as they come or else at random."""
    if is_test is not None:
        return rows[~is_test[rows]], rows[is_test[rows]]
    return hold_out(derive_rng(seed, "hold-out", 0, client).permutation(rows), fraction)


def deal_test_set(train_labels: list[Tensor], test_labels: Tensor, seed: int) -> list[Tensor]:
    """Share a central test set out, each class in proportion to the clients' training samples.

    Together the clients then score every test sample once, and each scores data like its own.
    """
    classes, sizes = np.unique(test_labels, return_counts=True)
    top = int(classes.max()) + 1
    held = np.array([np.bincount(labels, minlength=top)[classes] for labels in train_labels])
    held[:, held.sum(axis=0) == 0] = 1
    edges = held.cumsum(axis=0) * sizes // held.sum(axis=0)
    counts = np.diff(edges, axis=0, prepend=0)
    return _deal(test_labels, counts, derive_rng(seed, "test set"))
