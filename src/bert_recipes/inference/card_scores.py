"""The scores in a model card: the run's own, and those of `evaluate`. A score that means little is left out."""

import contextlib
import json
from pathlib import Path
from typing import Any

import yaml
from tabulate import tabulate

from bert_recipes.checkpoints.folder import RunFolder
from bert_recipes.checkpoints.reader import Checkpoint
from bert_recipes.checkpoints.record import Record
from bert_recipes.console import notice
from bert_recipes.errors import UserError, first_line
from bert_recipes.inference.markdown import table
from bert_recipes.runlog import COLLAPSED, DIAGNOSTICS, METRICS, RECIPE, RESULTS, last_evaluation, last_probes
from bert_recipes.tokenization.tokenizer import MANY_UNKNOWN
from bert_recipes.verdicts import baseline_sentences

_STREAM_LOSS = "loss/"
_TRIAL_STEPS, _TRIAL_ROWS = 20, 30  # A run below both only tries the commands out.


def _read_scores(file: str, source: Checkpoint) -> dict[str, Any]:
    """Returns the line that is about these very weights. A run's folder may since have come to stand for others."""
    fix = f"Write it with `bert-recipes evaluate {source.path} ... --json > FILE`."
    try:
        content = Path(file).expanduser().read_bytes()  # PowerShell's `>` writes UTF-16.
        text = content.decode(json.detect_encoding(content))
        lines = [json.loads(line) for line in text.splitlines() if line.strip()]
        matching = [line for line in lines if source.matches(line.get("weights_id"))]
    except (OSError, ValueError, AttributeError) as error:
        raise UserError(f"--scores {file} cannot be read: {first_line(error)}. {fix}") from None
    if not matching:
        raise UserError(f"{file} has scores of other models, but none of the weights in {source.path}. {fix}")
    return matching[-1]


def _unreliable(scores: dict[str, Any]) -> dict[str, str]:
    """Returns the scores that mean little, each with its reason. Earlier releases only counted the tokens of --text."""
    if "unreliable" in scores:
        return scores["unreliable"]
    counts = scores.get("counts", {})
    share = counts.get("unknown_tokens", 0) / (counts.get("tokens") or 1)
    return dict.fromkeys(scores, f"{share:.0%} of the tokens are unknown to the model") if share > MANY_UNKNOWN else {}


def _baselines(scores: dict[str, Any]) -> str:
    """Returns a list of how the model compares with each baseline. It quotes scores, so they must be reliable."""
    quoted = {lead["metric"] for lead in scores.get("against_baselines", {}).values() if lead}
    sentences = [] if quoted & {*_unreliable(scores)} else baseline_sentences(scores)
    return "\n" * bool(sentences) + "".join(f"\n- {sentence}" for sentence in sentences)


def evaluated_scores(file: str, source: Checkpoint) -> str:
    """Returns the card's text on a file with the output of `evaluate --json`."""
    scores = _read_scores(file, source)
    names, reasons = [name for name in scores if f"{name}_interval" in scores], _unreliable(scores)
    left_out = [name for name in names if name in reasons]
    why = " and ".join(dict.fromkeys(reasons[name] for name in left_out)) or "it has none"
    if left_out == names:
        raise UserError(
            f"No score in {file} can be published, as {why}. Evaluate on other data, or leave out --scores."
        )
    if left_out:
        notice(f"The model card leaves out {', '.join(left_out)}, as {why}.")
    rows = [[name, scores[name], *scores[f"{name}_interval"]] for name in names if name not in reasons]
    baselines = _baselines(scores)
    scored = table(["Measure", "Score", "From", "To"], rows)
    return f"These are from `bert-recipes evaluate`, with 95% intervals.\n\n{scored}{baselines}"


def _folder_of(source: Checkpoint) -> RunFolder:
    return RunFolder(source.path.rpartition("/")[0] or ".")


def _results(source: Checkpoint, scores: dict[str, Any]) -> dict[str, Any]:
    """Returns the results.json beside the checkpoint, if it is about the evaluation that gave `scores`."""
    with contextlib.suppress(UserError, ValueError, LookupError, TypeError):
        results = json.loads(_folder_of(source).read_text(RESULTS))
        if all(results[name] == scores[name] for name in ("step", "loss")):
            return results
    return {}


def _logged_scores(source: Checkpoint, record: Record) -> dict[str, Any]:
    """Returns the checkpoint's own scores, or else the last ones up to its step in the log of its run's folder."""
    if record.scores:
        return record.scores
    folder = _folder_of(source)
    try:
        if yaml.safe_load(folder.read_text(RECIPE) or "{}").get("run_name") != record.recipe["run_name"]:
            return {}
        log = folder.read_text(METRICS)
    except UserError:
        return {}
    scores = last_evaluation(log, source.step)
    if not scores or (record.causal_steps and scores["step"] <= record.causal_steps):
        return {}
    # The other probes read other files, of which it is not known how well the tokenizer spells them.
    probes = last_probes(log, scores["step"])
    return scores | {name: value for name, value in probes.items() if name.startswith("word_order")}


def has_collapsed(source: Checkpoint) -> bool:
    """Returns whether the evaluation of these very weights gave nearly all rows one answer."""
    scores = _logged_scores(source, source.record) if source.record else {}
    return bool(scores.get(COLLAPSED)) and scores["step"] == source.step


def refuse_collapsed(source: Checkpoint, is_allowed: bool) -> None:
    if not (source.record and has_collapsed(source)):
        return
    problem = f"{source.path} has collapsed: it gave nearly all of its evaluation data the same answer."
    rows = _logged_scores(source, source.record)["samples"]
    if not is_allowed and (source.record.total_steps >= _TRIAL_STEPS or rows >= _TRIAL_ROWS):
        raise UserError(f"{problem} Train it again as its run's results.json advises, or pass --allow_collapsed.")
    notice(problem)


def _doubt(record: Record, results: dict[str, Any]) -> str | None:
    """Returns why the scores of a run's own evaluation mean little, if they do."""
    if (record.unknown_share or 0) > MANY_UNKNOWN:
        return f"{record.unknown_share:.0%} of the tokens of its evaluation data are unknown to the tokenizer"
    return record.seen_rows.get("doubt") or next(iter(_unreliable(results).values()), None)


def own_scores(source: Checkpoint, record: Record) -> str:
    """Returns the card's text on the evaluation of the run that wrote the checkpoint."""
    scores = {name: value for name, value in _logged_scores(source, record).items() if name not in DIAGNOSTICS}
    results = _results(source, scores)
    if reason := _doubt(record, results):
        notice(f"The model card has no metrics of {source.path}, as {reason}.")
        return f"The last phase has no scores here, as {reason}."
    if not scores:
        notice(f"No evaluation is on record beside {source.path}, so the model card has no metrics.")
        return "No evaluation of the last phase is on record."
    streams = {name: scores.pop(name) for name in [*scores] if name.startswith(_STREAM_LOSS)}
    text = f"On the last phase's evaluation data:\n\n{tabulate([scores], 'keys', 'github', floatfmt='.4f')}"
    if streams:
        rows = [(name.removeprefix(_STREAM_LOSS), loss) for name, loss in streams.items()]
        text += f"\n\n{table(['Stream', 'Validation loss'], rows)}"
    text += _baselines(results)
    if record.unknown_share is None:
        text += "\n\nThe run did not record how many of that data's tokens are unknown to the tokenizer."
    return text
