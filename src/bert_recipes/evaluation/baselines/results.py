"""The entries `baselines` and `against_baselines`, as results.json and `evaluate --json` have them."""

from collections.abc import Mapping, Sequence
from typing import Any

from bert_recipes.evaluation.estimates import Estimate
from bert_recipes.evaluation.paired import difference, json_number, plain_difference
from bert_recipes.evaluation.scorer import Comparison


def baseline_results(
    baselines: Mapping[str, Comparison], names: Sequence[str], metric: str, model: Estimate | None
) -> dict[str, Any]:
    """Returns each baseline's scores, and the model's lead over it in `metric` if its score is given."""
    scores, against = {}, {}
    for baseline, comparison in baselines.items():
        scores[baseline] = {name: json_number(score) for name, score in comparison.scores().items() if name in names}
        if model and (lead := difference(comparison.estimates([metric])[metric], model)):
            against[baseline] = {"metric": metric, "score": json_number(model.value), **plain_difference(metric, lead)}
    return {"baselines": scores, "against_baselines": against} if scores else {}
