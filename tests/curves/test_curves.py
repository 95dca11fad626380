import json

import pytest
from curves import record


@pytest.mark.parametrize("kind", record.KINDS)
def test_the_pinned_loss_curves_hold(kind):
    pinned, now = json.loads(record.CURVES.read_text())[kind], record.curves_of(kind)
    assert now.keys() == pinned.keys() == {"mlm", "classification", "tagging"}
    for task, curves in pinned.items():
        assert len(curves["loss"]) == 20
        for name, values in curves.items():  # The tolerance is for another processor's rounding.
            assert now[task][name] == pytest.approx(values, rel=2e-4), f"{task}: {name}"
