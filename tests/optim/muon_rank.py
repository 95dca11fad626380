"""One rank of test_muon.py's shared steps. A process of its own must be able to import it."""

import os
from unittest import mock

import torch

from bert_recipes import distributed
from bert_recipes.model import MosaicBertConfig, MosaicBertForMaskedLM
from bert_recipes.optim import muon
from bert_recipes.optim.muon import Muon, orthogonalise


def take_steps(rank, ranks, machines, folder, in_bf16):
    """Takes three steps on the same gradients, and saves the weights and how many matrices this rank worked on."""
    own = {"RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks // machines}
    os.environ.update({name: str(value) for name, value in own.items()})
    torch.distributed.init_process_group("gloo", f"file://{folder}/store-{ranks}", world_size=ranks, rank=rank)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 96}
    model = MosaicBertForMaskedLM(MosaicBertConfig(vocab_size=64, **sizes))
    optimizer, peers = Muon(model, 0.01, (0.9, 0.98), 1e-6, 1e-3, in_bf16=in_bf16), distributed.local_peers(60)
    with mock.patch.object(muon, "orthogonalise", wraps=orthogonalise) as watched:
        for _ in range(3):
            for weight in model.parameters():
                weight.grad = torch.randn_like(weight)
            if peers:
                optimizer.prepare_step(peers)
            optimizer.step()
    matrices = sum(len(call.args[0]) for call in watched.call_args_list) // 3
    torch.save((model.state_dict(), matrices), f"{folder}/{rank}-of-{ranks}.pt")
