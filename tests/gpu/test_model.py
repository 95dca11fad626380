"""The encoder's values on a real GPU, with compiled blocks and each attention kernel."""

import copy

import pytest
import torch
from model.test_options import MODERNBERT, model_with

from bert_recipes.model import backends
from bert_recipes.model.backends import BACKENDS

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda")
LENGTHS = [200, 150, 33, 1]  # The second sequence spans two of FlexAttention's tiles.
IDS = torch.randint(1, 64, (sum(LENGTHS),), generator=torch.Generator().manual_seed(1))


@pytest.fixture(params=[(name, name != "varlen") for name in BACKENDS], ids=lambda pair: pair[0])
def model(request):
    name, has_alibi = request.param
    if reason := backends.obstacle(name, backends.Workload(GPU, torch.float16, 2, 64, 0.0, has_alibi)):
        pytest.skip(reason)
    torch._dynamo.reset()
    model = model_with(hidden_size=128, attention_backend=name, **({} if has_alibi else MODERNBERT)).to(GPU)
    model._compile_blocks(True)
    return model


def states(model, ids, is_causal):
    with torch.autocast("cuda", torch.float16):
        everywhere = torch.arange(len(ids), device=model.device)
        return model._states_at(ids.to(model.device), LENGTHS, everywhere, is_causal=is_causal)


def test_nothing_leaks_across_sequences_or_from_the_future(model):
    for place in (200, 255, 256, 349):
        other = IDS.clone()
        other[place] = IDS[place] % 63 + 1
        for is_causal, first in ((False, 200), (True, place)):
            moved = states(model, IDS, is_causal) != states(model, other, is_causal)
            changed = moved.any(1).nonzero().flatten().tolist()
            assert place in changed
            assert set(changed) <= set(range(first, 350))


def test_states_and_gradients_follow_the_cpus_also_with_gradient_checkpointing(model):
    plain = copy.deepcopy(model).to("cpu", torch.float64)
    plain._compile_blocks(False)
    plain.config.attention_backend = "sdpa"
    upstream = torch.randn(len(IDS), 128)

    def results(own, is_causal):
        output = states(own, IDS, is_causal)
        gradients = torch.autograd.grad(output, [*own.bert.parameters()], upstream.to(output))
        return output, torch.cat([gradient.flatten() for gradient in gradients])

    for is_causal in (False, True):
        for actual, expected in zip(results(model, is_causal), results(plain, is_causal), strict=True):
            assert backends.relative_error(actual, expected, order=2) < 0.05
        model.train().gradient_checkpointing_enable({"use_reentrant": False})
