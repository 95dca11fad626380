"""The loss of a model that knows only how frequent each token is: `python scripts/unigram_entropy.py CORPUS`."""

import sys

import numpy as np
from streaming import LocalDataset

for split in ("train", "val"):
    samples = LocalDataset(f"{sys.argv[1]}/{split}/512")
    counts = np.bincount(np.concatenate([samples[index]["input_ids"][1:-1] for index in range(len(samples))]))
    shares = counts[counts > 0] / counts.sum()
    print(f"{split}: {-(shares * np.log(shares)).sum():.3f} nats")
