"""What the metrics and the columns of the built-in tasks mean."""

import re
from collections.abc import Iterable

_QUANTILES = {"p10": "first decile", "median": "median", "p90": "ninth decile"}

# The first pattern that matches a whole name explains it.
_MEANINGS = {
    "val": "Held out from the training data. It alone chooses the weights.",
    "test": "Scored once, at the end. It chooses nothing.",
    "natural": "The further test split of --natural.",
    "balanced": "A test split in which no answer is favoured.",
    "test_shuffled": "The test questions with their images shuffled: what is left without them.",
    "new_train": "The train split of data that the run has not seen.",
    "seen": "A sample of the training examples.",
    "edits": "Pairs of a text and an edit that changes its label.",
    "descriptions": "The definitions of --descriptions.",
    "examples|questions": "How many there are. A figure that rests on another number gives its n.",
    "loss": "The task's mean loss; lower is better. An answer outside the vocabulary has none.",
    "accuracy": "The percentage of right answers.",
    "accuracy_ceiling": "The most that the answers in the model's vocabulary could score.",
    "accuracy_worst_group": "The accuracy of the group that does worst.",
    "accuracy_yes_no": "The accuracy where the answer is yes or no.",
    "accuracy_number": "The accuracy where the answer is a number.",
    "accuracy_other": "The accuracy where the answer is anything else.",
    "accuracy_(originals|edits)": r"The accuracy on the pairs' \1.",
    "accuracy_both": "The percentage of pairs of which both are right.",
    r"accuracy_at_(\d+)": r"The percentage whose right word is among the first \1.",
    "labelled_accuracy": "The percentage of words with the right head and relation.",
    "mean_vector_(.*)": r"\1 for a baseline: the mean of the definition's word vectors.",
    "rank": "How many words score above the right one.",
    "decoder_calls": "How many outcomes, such as trees, the model evaluates per example.",
    "support": "The number of outcomes that have any probability.",
    "one_outcome": "The percentage of examples for which a single outcome has all the probability.",
    "certified": "The percentage of examples whose sum and gradient are exact.",
    "entropy": "Of the distribution over the latent variable, in nats.",
    "trees_over_1_percent": "How many trees of a sentence have more than 1% probability.",
    "stopped_early": "The percentage of sentences for which the solver ran out of steps or slots.",
    "inexact_gradient": "The percentage of sentences whose gradient may not be the true one.",
    "distortion": "The expected reconstruction loss, in nats.",
    "rate": "The divergence of the code from its prior, in nats.",
    "negative_elbo": "An upper bound on the negative log-likelihood, in nats.",
    "elbo_bits_per_dim": "The negative ELBO, in bits per pixel.",
    "bits_per_dim": "The negative log-likelihood by importance sampling, in bits per pixel.",
    r"d_0_(\d+)": r"The mean distance to the target from \1 steps before the end, in metres.",
    r"d_T_(\d+)": r"The mean distance at which the agent then stops.",
    r"d_delta_(\d+)": r"The first less the second: the metres gained, over walks_\1 walks.",
    r"walks_(\d+)": r"How many walks start \1 steps before an episode's end.",
    "gradient_norm": "The gradient's length, before any clipping.",
    "loss_variance": "The variance of the loss between the examples of a batch.",
    "loss_variance_(ordinary|reweighted)": r"That variance on the \1 steps.",
    "weight": "The mean importance weight of the examples.",
    "u_(.*)": r"How much of the \1 is kept in a counterfactual; 1 is all.",
    "split": "The part of the data.",
    "value": "The group: its value in that column.",
    "agent": "A rule that takes the model's place.",
    "type": "The type of question.",
    "new (image|question)": r"The percentage of answers that stay the same with another \1.",
    "by chance": "How many would stay by chance.",
    "shortcut": "A verdict that used no labels. `cvljax audit` on this run gives a sounder one.",
    "steps": "The updates that were made.",
    "step scored": "The update whose weights are reported.",
    "seconds per step": "The mean time of an update, without compiling and validation.",
}
_PERCENT = re.compile(r".*accuracy.*|certified|one_outcome|stopped_early|inexact_gradient")


def meaning(name: str) -> str | None:
    for pattern, text in _MEANINGS.items():
        if found := re.fullmatch(pattern, name):
            return found.expand(text)
    stem, _, ending = name.rpartition("_")
    whole = meaning(stem) if ending in _QUANTILES else None
    return whole and f"{whole} This is its {_QUANTILES[ending]}."


def legend(names: Iterable[str]) -> dict[str, str]:
    """For those of the names that are ours."""
    return {name: text for name in names if (text := meaning(name))}


def is_percent(name: str) -> bool:
    return _PERCENT.fullmatch(name) is not None
