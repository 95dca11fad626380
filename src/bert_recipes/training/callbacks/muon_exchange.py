"""Shares the work of Muon's step among the ranks of a machine."""

import torch
from composer import Callback, Logger, State

from bert_recipes.distributed import Peers
from bert_recipes.optim.muon import Muon


class MuonExchange(Callback):
    def __init__(self, optimizer: Muon, peers: Peers) -> None:
        self._optimizer = optimizer
        self._peers = peers

    def after_train_batch(self, state: State, logger: Logger) -> None:
        self._optimizer.prepare_step(self._peers)
        if state.device.name == "gpu":  # If a rank is gone, the step must stop here, and not within the update.
            torch.cuda.current_stream().synchronize()
