"""A small Transformer that predicts bytes, with each kind of attention and of experts."""

import dataclasses
import functools
from pathlib import Path
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro
from flax import nnx
from jax import Array

from cvljax import train
from cvljax._io.errors import InputError
from cvljax._io.run_folder import RunFolder
from cvljax.data._files import File, find_files, only
from cvljax.data._split_names import split_of
from cvljax.data.text._conllu import is_conllu, read_blocks
from cvljax.nn import SparseExperts, SparseMultiHeadAttention
from experiments import _table

_TEXT = "# text = "


def read_text(files: list[File], split: str) -> np.ndarray:
    """The bytes of a split's sentences, one on each line."""
    files = [file for file in files if is_conllu(file) and split_of(file.name) == split]
    blocks = read_blocks(only(files, f"the {split} split")) if files else ()
    lines = (line for block in blocks for line in block.lines if isinstance(line, str))
    text = "\n".join(line.removeprefix(_TEXT) for line in lines if line.startswith(_TEXT))
    if not text:
        raise InputError(f"No CoNLL-U file for the {split} split has lines that start {_TEXT!r}.")
    return np.frombuffer(text.encode(), np.uint8).astype(np.int32)


def top_two(scores: Array) -> Array:
    """A softmax over the two best experts, as in Mixtral (Jiang et al., 2024)."""
    best = jax.nn.one_hot(jax.lax.top_k(scores, 2)[1], scores.shape[-1], dtype=bool).any(-2)
    return jax.nn.softmax(scores, where=best)


def dense_mixture(layer: SparseExperts, x: Array) -> Array:
    """Every expert on every token, under a softmax, in plain matrix products."""
    probs = jax.nn.softmax(x @ layer.router_kernel[...])
    hidden = jnp.einsum("btd,edh->bteh", x, layer.in_kernel[...])
    hidden = layer.activation(hidden + layer.in_bias[...][None, None]) * probs[..., None]
    return jnp.einsum("bteh,ehd->btd", hidden, layer.out_kernel[...]) + probs @ layer.out_bias[...]


class Block(nnx.Module):
    def __init__(self, task: "LanguageModel", rngs: nnx.Rngs) -> None:
        width, self.dense = task.width, task.method == "dense"
        self.first, self.second = nnx.LayerNorm(width, rngs=rngs), nnx.LayerNorm(width, rngs=rngs)
        self.attention = (
            nnx.MultiHeadAttention(task.heads, width, decode=False, rngs=rngs)
            if task.attention == "softmax"
            else SparseMultiHeadAttention(task.heads, width, learn_alpha=True, rngs=rngs)
        )
        router = top_two if task.method == "top-2" else "sparsemax"
        self.experts = SparseExperts(
            width, 2 * width, task.experts, router=router, activation=jax.nn.relu, rngs=rngs
        )

    def __call__(self, x: Array) -> tuple[Array, dict[str, Array]]:
        x += self.attention(self.first(x), mask=jnp.tri(x.shape[1], dtype=bool)[None, None])
        if self.dense:
            used = jnp.full(len(x), float(len(self.experts.in_kernel[...])))
            y, balance = dense_mixture(self.experts, self.second(x)), 1.0
        else:
            y, routing = self.experts(self.second(x), has_aux=True)
            used, balance = routing.support_size.mean(axis=1), routing.balance_loss
        return x + y, {"experts_per_token": used, "balance_loss": jnp.full(len(x), balance)}


class Transformer(nnx.Module):
    def __init__(self, task: "LanguageModel", rngs: nnx.Rngs) -> None:
        self.bytes = nnx.Embed(256, task.width, rngs=rngs)
        self.positions = nnx.Embed(task.context, task.width, rngs=rngs)
        self.blocks = nnx.data([Block(task, rngs) for _ in range(task.layers)])
        self.norm = nnx.LayerNorm(task.width, rngs=rngs)
        self.output = nnx.Linear(task.width, 256, rngs=rngs)

    def __call__(self, text: Array) -> tuple[Array, dict[str, Array]]:
        """The next byte's logits, and the routing's figures as means over the layers."""
        x, figures = self.bytes(text) + self.positions(jnp.arange(text.shape[1]))[None], []
        for block in self.blocks:
            x, own = block(x)
            figures.append(own)
        return self.output(self.norm(x)), jax.tree.map(lambda *v: sum(v) / len(v), *figures)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LanguageModel(train.Task):
    """Predict the next byte of a treebank's sentences. The method is that of the experts."""

    methods: ClassVar = ("sparsemax", "top-2", "dense")
    presets: ClassVar = {
        "quick": {"steps": 20, "eval_every": 20, "width": 16, "context": 16, "layers": 1},
        "paper": {"steps": 5000, "batch_size": 64, "width": 256, "context": 256, "layers": 4},
    }

    attention: Literal["softmax", "learned-alpha"] = "learned-alpha"
    steps: int = 1000
    eval_every: int = 500
    batch_size: int = 16
    learning_rate: float = 1e-2
    width: int = 64
    heads: int = 4
    layers: int = 2
    experts: int = 8
    context: int = 64

    def load(self, path: Path | None, info: dict[str, Any] | None) -> train.Data:
        if path is None:
            raise InputError("This needs a folder of CoNLL-U files for train, dev and test.")
        with find_files(path) as files:
            texts = {split: read_text(files, split) for split in ("train", "val", "test")}
        windows = np.lib.stride_tricks.sliding_window_view
        return train.Data(
            {k: {"text": windows(x, self.context + 1)[:: self.context]} for k, x in texts.items()}
        )

    def build(self, info: dict[str, Any], rngs: nnx.Rngs) -> Transformer:
        return Transformer(self, rngs)

    def evaluate(self, model: Transformer, batch: Any, step: train.Step) -> train.Output:
        logits, figures = model(batch["text"][:, :-1])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["text"][:, 1:])
        return train.Output(losses.mean(axis=1), figures)

    def loss(self, model: Transformer, batch: Any, step: train.Step) -> train.Output:
        output: Any = self.evaluate(model, batch, step)
        return train.Output(output.loss + 0.01 * output.metrics["balance_loss"], output.metrics)

    def optimizer(self) -> optax.GradientTransformation:
        rate = optax.warmup_cosine_decay_schedule(
            0, self.learning_rate, self.steps // 10, self.steps
        )
        return optax.chain(optax.clip_by_global_norm(1), optax.adam(rate))


def alphas(runs: list[RunFolder]) -> dict[str, Any]:
    """Each seed's alphas, by layer and head."""
    models: Any = map(functools.partial(train.load_model, LanguageModel), (r.path for r in runs))
    return {"alphas": [[block.attention.alpha.tolist() for block in m.blocks] for m in models]}


def main(options: _table.Options) -> None:
    rows = {}
    for attention in ("softmax", "learned-alpha"):
        for method in LanguageModel.methods[::-1]:
            task = LanguageModel.from_preset(options.preset, method=method, attention=attention)
            more = None if attention == "softmax" else alphas
            rows[f"{attention}-{method}"] = _table.Row(task, _table.rates(task.learning_rate), more)
    _table.run_table("language-model", rows, options)


if __name__ == "__main__":
    main(tyro.cli(_table.Options, description=__doc__))
