import collections
import dataclasses

import numpy as np
from flax import nnx

from cvljax import train
from cvljax.train._batches import Layout, training_batches

WIDTHS = np.array([2, 5, 2, 2, 5, 2, 9, 2])


class Ragged:
    buckets = WIDTHS

    def __len__(self):
        return len(WIDTHS)

    def __getitem__(self, rows):
        (width,) = set(WIDTHS[rows])
        return {"row": rows, "x": np.ones((len(rows), width), np.float32)}


def test_every_example_is_met_equally_often_and_a_resume_is_exact():
    batches = training_batches(Ragged(), Layout(3), seed=0)
    rows = [next(batches).examples["row"].tolist() for _ in range(5)]
    resumed = training_batches(Ragged(), Layout(3), seed=0)
    resumed.set_state(batches.get_state())
    later = [next(batches).examples["row"].tolist() for _ in range(11)]
    assert [next(resumed).examples["row"].tolist() for _ in range(11)] == later
    assert collections.Counter(np.ravel(rows + later)) == dict.fromkeys(range(8), 6)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Counting(train.Task):
    def load(self, path, info):
        return train.Data({"train": Ragged(), "val": Ragged()})

    def build(self, info, rngs):
        return nnx.Linear(1, 1, rngs=rngs)

    def loss(self, model, batch, step):
        by_word = batch["row"], batch["x"].sum(1)
        return train.Output(
            model(batch["x"][:, :1])[:, 0], {"row": batch["row"], "by_word": by_word}
        )


def test_evaluation_counts_each_example_once_with_its_weight(tmp_path):
    result = train.fit(Counting(steps=1, batch_size=3), tmp_path, devices=1, verbose=False)
    assert result["metrics"]["val"]["row"] == 3.5
    assert result["metrics"]["val"]["by_word"] == np.average(np.arange(8), weights=WIDTHS)
