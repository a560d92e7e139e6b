"""The vqa task's network, cut where counterfactuals are mixed."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from cvljax import Mixture, log_expectation, sparsemap, sparsemax
from cvljax.data.vqa import PADDING
from cvljax.nn import BAN, Pythia, UpDn
from cvljax.nn._layers import GRU, PatchEncoder, dropout, embedding_table
from cvljax.structures import BitVector
from cvljax.tasks.vqa import _tuning
from cvljax.tasks.vqa._encoders import TRANSFORMER

if TYPE_CHECKING:
    from cvljax.tasks.vqa._task import VQA

Inputs = Mapping[str, Any]
"""Each modality's values and, last, its mask of real positions."""

_REGION_DROPOUT = {"resnet18": 0.6, TRANSFORMER: 0.5}
_MAPPINGS: dict[str, Callable[..., Array]] = {"softmax": jax.nn.softmax, "sparsemax": sparsemax}


class Answered(NamedTuple):
    logits: Array
    regions: Array
    """Each region's weight, or its probability of being seen."""
    calls: Array
    """How often the classifier ran for each example."""
    question: Array
    image: Array
    """The regions' mean under those weights."""
    exact: Array


class QuestionOnly(nnx.Module):
    """UpDn's GRU under a classifier."""

    def __init__(
        self, task: "VQA", words: int, embedding: int, answers: int, rngs: nnx.Rngs
    ) -> None:
        self.question_width, self.dropout = task.hidden, task.dropout
        self.embed = embedding_table(words, embedding, rngs)
        self.read = GRU(embedding, task.hidden, rngs=rngs)
        self.joint = nnx.Linear(task.hidden, 2 * task.hidden, rngs=rngs)
        self.answer = nnx.Linear(2 * task.hidden, answers, rngs=rngs)

    def __call__(self, question: Array, keys: Array | None) -> Array:
        logits: Array = self.answer(
            dropout(jax.nn.relu(self.joint(question)), self.dropout, keys, 1)
        )
        return logits


class GivenWords(nnx.Module):
    """Embeddings from the vectors of a frozen encoder, or from the user's."""

    def __init__(self, info: dict[str, Any], embedding: int, rngs: nnx.Rngs) -> None:
        self.mean = nnx.Variable(jnp.array(info["word_mean"], jnp.float32))
        self.scale = nnx.Variable(jnp.array(info["word_scale"], jnp.float32))
        self.project = nnx.Linear(len(info["word_mean"]), embedding, rngs=rngs)

    def __call__(self, vectors: Array) -> Array:
        return self.project((vectors - self.mean[...]) / self.scale[...])


def _mean_word(words: Array, real: Array) -> tuple[Array, Array]:
    """Each question as one word, the mean of its own."""
    total = jnp.sum(words, axis=1, keepdims=True, where=real[..., None])
    return total / jnp.maximum(real.sum(1), 1)[:, None, None], real.any(1, keepdims=True)


def _last(states: Array, real: Array) -> Array:
    last = jnp.argmax(jnp.cumsum(real, axis=1), axis=1)
    return jnp.take_along_axis(states, last[:, None, None], axis=1)[:, 0]


class Model(nnx.Module):
    """A network behind the standardisation and projection of the regions."""

    def __init__(self, task: "VQA", info: dict[str, Any], rngs: nnx.Rngs) -> None:
        self.attention, self.budget = task.attention, task.budget
        self.sigmoid, self.blind = task.answer_loss == "sigmoid", info["source"] == "blank"
        self.mean = nnx.Variable(jnp.array(info["mean"], jnp.float32))
        self.scale = nnx.Variable(jnp.array(info["scale"], jnp.float32))
        width = task.region_width or len(info["mean"])
        layers: list[Any] = []
        if info["source"] == "scratch":
            layers = [PatchEncoder(width, rngs=rngs)]
        elif task.region_width:
            layers = [nnx.Linear(len(info["mean"]), width, rngs=rngs)]
        self.project = nnx.data(layers)
        usual = _REGION_DROPOUT.get(info["source"].split()[0], 0.0)
        self.region_dropout = usual if task.region_dropout is None else task.region_dropout
        words, answers = len(info["words"]), len(info["answers"])
        embedding = info.get("embedding", task.embedding)
        shared: Any = {
            "embedding": embedding,
            "hidden": task.hidden,
            "attention_dropout": task.attention_dropout,
            "dropout": task.dropout,
            "rngs": rngs,
        }
        makers: dict[str, Callable[[], Any]] = {
            "updn": lambda: UpDn(words, answers, width, **shared),
            "pythia": lambda: Pythia(words, answers, width, fusion=task.fusion, **shared),
            "ban": lambda: BAN(words, answers, width, glimpses=task.glimpses, **shared),
            "question-only": lambda: QuestionOnly(task, words, embedding, answers, rngs),
        }
        self.network: Any = makers[task.model]()
        self.bilinear, self.given_words = task.model == "ban", "word_source" in info
        self.mean_words = task.mean_words and not self.bilinear
        if self.given_words:
            self.network.embed = GivenWords(info, embedding, rngs)
        self.widths = self.network.question_width, width, answers
        self.expert: Any = nnx.data(None)
        self.tuned = nnx.data(_tuning.build(task, info, rngs))

    def encode(self, batch: Any, keys: Array | None = None, *, words: bool = False) -> Inputs:
        """All that precedes the mix. With `words`, the question stops short of the GRU."""
        batch = batch if self.tuned is None else self.tuned(batch)
        real = batch["tokens"] != PADDING
        given = batch["word_features" if self.given_words else "tokens"]
        if self.given_words and self.mean_words and not words:
            # The embedding is affine, so the mean may come first, which is far less work.
            given, real = _mean_word(given, real)
        embedded = self.network.embed(given)
        question = embedded if words else self._read(embedded, real)
        regions = (batch["regions"] - self.mean[...]) / self.scale[...]
        if self.blind:
            # Zeros would switch the product with the question off for good.
            regions = jnp.ones_like(regions)
        elif self.region_dropout:
            # One mask per image: whole channels drop out of all its regions.
            regions *= dropout(jnp.ones_like(regions[:, :1]), self.region_dropout, keys, 2)
        for layer in self.project:
            regions = layer(regions)
        # The keys are affine in the regions, so mixing them equals making them from the mix.
        # At the paper's size they are most of a pass.
        region_keys = getattr(self.network, "region_key", lambda x: x)(regions)
        return {
            "question": (question, real if words or self.bilinear else jnp.ones(len(real), bool)),
            "image": (regions, region_keys, batch["region_mask"]),
        }

    def _read(self, words: Array, real: Array) -> Any:
        read = self.network.read(*(_mean_word(words, real) if self.mean_words else (words, real)))
        # BAN's states have the axes of words, from which the wrapping tells them apart.
        return {"states": read} if self.bilinear else read

    def _encoded(self, inputs: Inputs) -> Any:
        values, real = inputs["question"]
        return self._read(values, real) if getattr(values, "ndim", None) == 3 else values

    def question(self, inputs: Inputs) -> Array:
        """One vector for each question. BAN's is the state after the last word."""
        encoded, real = self._encoded(inputs), inputs["question"][1]
        return _last(encoded["states"], real) if self.bilinear else jnp.asarray(encoded)

    def _bilinear(self, inputs: Inputs, keys: Array | None) -> Answered:
        states, words = self._encoded(inputs)["states"], inputs["question"][1]
        regions, region_keys, real = inputs["image"]
        mapping = _MAPPINGS[self.attention]
        pairs = self.network.attend(states, words, region_keys, real, mapping=mapping, keys=keys)
        logits = self.network.classify(states, words, regions, pairs, keys=keys)
        weights, once = pairs.sum(2).mean(1), jnp.ones(len(real), jnp.int32)
        image = jnp.einsum("br,brw->bw", weights, regions)
        return Answered(logits, weights, once, _last(states, words), image, once > 0)

    def __call__(self, inputs: Inputs, keys: Array | None = None) -> Answered:
        if self.bilinear:
            return self._bilinear(inputs, keys)
        question, (regions, region_keys, real) = self.question(inputs), inputs["image"]
        once, exact = jnp.ones(len(question), jnp.int32), jnp.ones(len(question), bool)
        if isinstance(self.network, QuestionOnly):
            unseen = jnp.zeros(real.shape), once, question, jnp.zeros_like(regions[:, 0]), exact
            return Answered(self.network(question, keys), *unseen)
        scores = self.network.attend(question, region_keys, keys=keys)
        latent: Array | Mixture | None = None
        if self.attention == "latent-set":
            # A bit is undecided between scores of 0 and 1, so that is where the scores start.
            latent = sparsemap(jnp.where(real, scores + 0.5, -jnp.inf), BitVector(self.budget))
            weights, calls = latent.marginals, jnp.sum(latent.probs != 0, axis=-1)
            exact = latent.exact
        elif self.attention == "latent-region":
            weights = latent = sparsemax(scores, where=real)
            calls = jnp.sum(latent != 0, axis=-1)
        else:
            weights, calls = _MAPPINGS[self.attention](scores, where=real), once
        image = jnp.einsum("br,brw->bw", weights, regions)
        if latent is None:
            logits = self.network.classify(question, image, keys=keys)
        else:
            logits = self._marginalize(latent, question, regions, keys)
        return Answered(logits, weights, calls, question, image, exact)

    def _marginalize(
        self, latent: Array | Mixture, question: Array, regions: Array, keys: Array | None
    ) -> Array:
        """The logits of the answers' probabilities, summed over what is seen."""

        def log_probs(example: tuple[Array, Array, Array | None], z: Array) -> Any:
            question, regions, key = example
            if z.ndim:
                # A sum, unlike a mean, lets the classifier count.
                seen = jnp.matmul((z > 0).astype(regions.dtype), regions, precision="highest")
            else:
                seen = regions[z]
            own = None if key is None else key[None]
            logits = self.network.classify(question[None], seen[None], keys=own)[0]
            if self.sigmoid:
                return jax.nn.log_sigmoid(logits), jax.nn.log_sigmoid(-logits)
            return jax.nn.log_softmax(logits)

        found = log_expectation(log_probs, latent, (question, regions, keys))
        logits: Array = found[0] - found[1] if self.sigmoid else found
        return logits
