"""The network in figure 9 of Mehta et al., Pacer (USENIX Security 2022).

It reads a JSON file of [label, [count, ...]], trains on 70% of each label's
series, and prints how many of the rest it named rightly, and their number.
"""

import json
import sys
from pathlib import Path

import torch
from torch import Tensor, nn

FILTERS = 32
KERNEL = 16
POOL = 6
HIDDEN = 64
DROPOUT = 0.2
EPOCHS = 64
BATCH = 64


def network(length: int, labels: int) -> nn.Module:
    pooled = (length - 3 * (KERNEL - 1)) // POOL
    return nn.Sequential(
        nn.Conv1d(1, FILTERS, KERNEL), nn.ReLU(),
        nn.Conv1d(FILTERS, FILTERS, KERNEL), nn.ReLU(),
        nn.Conv1d(FILTERS, FILTERS, KERNEL), nn.ReLU(), nn.Dropout(DROPOUT),
        nn.MaxPool1d(POOL), nn.Dropout(DROPOUT), nn.Flatten(),
        nn.Linear(FILTERS * pooled, HIDDEN), nn.ReLU(), nn.Dropout(DROPOUT),
        nn.Linear(HIDDEN, labels),
    )


def scale(counts: Tensor) -> Tensor:
    """Makes each series run from 0 to 1."""
    low, high = counts.aminmax(dim=1, keepdim=True)
    return ((counts - low) / (high - low).clamp(min=1)).unsqueeze(1)


def training_set(labels: Tensor) -> Tensor:
    """Marks a random 70% of each label's series."""
    marks = torch.zeros_like(labels, dtype=torch.bool)
    for label in labels.unique():
        own = (labels == label).nonzero().flatten()
        marks[own[torch.randperm(len(own))[:len(own) * 7 // 10]]] = True
    return marks


def main(file: Path) -> None:
    torch.manual_seed(1)
    names, counts = zip(*json.loads(file.read_text()))
    labels, series = torch.tensor(names), scale(torch.tensor(counts).float())
    known = training_set(labels)

    model = network(series.shape[-1], len(set(names)))
    adam = torch.optim.Adam(model.parameters())
    rows = known.nonzero().flatten()
    for _ in range(EPOCHS):
        for batch in rows[torch.randperm(len(rows))].split(BATCH):
            adam.zero_grad()
            logits = model(series[batch])
            nn.functional.cross_entropy(logits, labels[batch]).backward()
            adam.step()

    right = model.eval()(series[~known]).argmax(dim=1) == labels[~known]
    print(json.dumps([int(right.sum()), len(right)]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
