"""Segmentation as a task of your own: a lazy Dataset, a small U-Net, a loss and metrics.

    novalayer run --task examples/segmentation.py:make_task --clients 4 --rounds 10 --optimizer adam

Each client then draws made-up scans. For your own, give `--dataset DIR` or a site's `--data DIR`,
with DIR/images/NAME.png and DIR/masks/NAME.png.
"""

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional
from torch.utils.data import Dataset

from novalayer import FederatedTask

SIDE = 32


class Scans(Dataset):
    def __init__(self, files):
        self.files = files

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        image = self.files[index]
        mask = image.parent.parent / "masks" / image.name
        return self._read(image) / 255, (self._read(mask) > 127).float()

    def _read(self, path):
        with Image.open(path) as image:
            return torch.tensor(np.array(image.convert("L").resize((SIDE, SIDE))))[None]


class MadeUpScans(Dataset):
    """A bright disc in noise. Each client's scanner has another brightness."""

    def __init__(self, client):
        self.client = client

    def __len__(self):
        return 80

    def __getitem__(self, index):
        rng = np.random.default_rng([self.client.index, index])
        (y, x), radius = rng.uniform(8, SIDE - 8, 2), rng.uniform(3, 7)
        rows, columns = np.ogrid[:SIDE, :SIDE]
        mask = np.hypot(rows - y, columns - x) < radius
        scan = 0.1 * (self.client.index % 4) + 0.4 * mask + rng.normal(0, 0.2, mask.shape)
        return torch.tensor(scan[None]), torch.tensor(mask[None]).float()


def block(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.ReLU()
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = block(1, 8)
        self.middle = nn.Sequential(nn.MaxPool2d(2), block(8, 16))
        self.up = block(24, 8)
        self.head = nn.Conv2d(8, 1, 1)

    def forward(self, scans):
        fine = self.down(scans)
        coarse = functional.interpolate(self.middle(fine), scale_factor=2)
        return self.head(self.up(torch.cat([fine, coarse], dim=1)))


def dice(found, masks):
    """One value for each scan. A scan with nothing to find, and nothing found, gets 1."""
    both, each = (found * masks).sum((1, 2, 3)), (found + masks).sum((1, 2, 3))
    return (2 * both + 1e-6) / (each + 1e-6)


def loss(logits, masks):
    soft_dice = dice(logits.sigmoid(), masks).mean()
    return functional.binary_cross_entropy_with_logits(logits, masks) + 1 - soft_dice


def score(logits, masks):
    return dice((logits > 0).float(), masks)


def metrics(logits, masks):
    found = score(logits, masks)
    return {"dice": found, "iou": found / (2 - found)}


def load(client):
    if client.data is None:
        return MadeUpScans(client)
    files = sorted((client.data / "images").glob("*.png"))
    return Scans(files[client.index :: client.count])


def make_task():
    better = {"dice": True, "iou": True}
    return FederatedTask(
        UNet, load, loss=loss, score=score, metrics=metrics, higher_is_better=better
    )
