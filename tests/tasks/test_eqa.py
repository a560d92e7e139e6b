"""The eqa task, mostly in a corridor whose shortest paths a few updates can learn."""

import base64
import io
import json
import re
import sys
import types

import numpy as np
import pytest
from PIL import Image

from cvljax import train
from cvljax.data import episodes, open_data
from cvljax.tasks import EQA
from cvljax.train import InputError
from cvljax.train._batches import load

SMALL = {"view_size": 16, "hidden": 8, "batch_size": 4, "buckets": 1, "gated": False}
SMALL |= {"steps": 60, "learning_rate": 0.02}


class Corridor:
    """A state is the distance to a light, which is white once the agent is there."""

    def start(self, episode, step):
        return 12 - step

    def move(self, state, action):
        return state - (action == 0)

    def distance(self, state):
        return abs(state)

    def render(self, states):
        colours = np.where(np.array(states)[:, None] == 0, 255, [90, 0, 0])
        return np.tile(colours[:, None, None], (1, 6, 8, 1)).astype(np.uint8)


def read_episodes(root, size):
    with open_data(root) as reading:
        return episodes.read_episodes(reading, size)[0]


def record(folder):
    rows = []
    for number in range(10):
        np.save(folder / f"e{number}.npy", Corridor().render(range(12, -1, -1)))
        own = {"episode": f"e{number}", "house": number // 2, "question": "Where is <it>?"}
        rows.append(json.dumps({**own, "actions": ["forward"] * 12 + ["stop"]}))
    (folder / "episodes.jsonl").write_text("\n".join(rows))
    return folder


@pytest.fixture
def corridor(tmp_path_factory, monkeypatch):
    monkeypatch.setitem(sys.modules, "corridor", types.SimpleNamespace(make=Corridor))
    return record(tmp_path_factory.mktemp("episodes"))


@pytest.mark.wide
@pytest.mark.parametrize(
    "method", ["erm", *(pytest.param(each, marks=pytest.mark.wide) for each in EQA.methods[1:])]
)
def test_a_navigator_learns_from_files_and_walks_in_a_users_simulator(corridor, tmp_path, method):
    # A mix blurs the one view that says stop, so it takes longer to learn.
    longer = {"steps": 200} if method == "mixup" else {}
    task = EQA(method=method, simulator="corridor:make", **SMALL | longer)
    result = train.fit(task, tmp_path, data=corridor, devices=1, verbose=False)
    found = result["metrics"]["test"]
    assert [found[f"{name}_10"] for name in ("d_0", "d_T", "d_delta", "walks")] == [10, 0, 10, 1]
    assert "d_delta_30" not in found
    simple = result["tables"]["Agents that learn nothing"][-1]
    assert (simple["agent"], simple["d_T_10"], simple["d_delta_10"]) == ("always forward", 90, -80)
    (section,) = train.explain(EQA, tmp_path, tmp_path / "why.html", episode="e3", away=4)
    assert "it takes: 4 forward, stop." in section.text[0]
    page = (tmp_path / "why.html").read_text()
    assert "<it>" not in page
    film = Image.open(io.BytesIO(base64.b64decode(re.search(r'gif;base64,([^"]*)', page)[1])))
    film.seek(film.n_frames - 1)
    assert film.convert("RGB").getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.wide
def test_without_a_simulator_only_imitation_is_scored(corridor, tmp_path):
    result = train.fit(EQA(**SMALL), tmp_path, data=corridor, devices=1, verbose=False)
    assert set(result["metrics"]["test"]) == {"loss", "accuracy"}
    (row,) = train.predict(EQA, tmp_path, away=5)
    assert row["actions"] == row["recorded"] == "5 forward, stop"
    with pytest.raises(InputError, match="e1 has 12 moves"):
        train.predict(EQA, tmp_path, episode="e1")
    later = train.evaluate(EQA, tmp_path, simulator="corridor:make", verbose=False)
    assert later["metrics"]["test"]["d_delta_10"] == 10


@pytest.mark.wide
def test_generated_houses_get_all_three_distances_and_a_map(tmp_path):
    result = train.fit(EQA.from_preset("quick", question=False), tmp_path, verbose=False)
    found = result["metrics"]["test"]
    assert 0 < found["d_0_10"] < found["d_0_30"] < found["d_0_50"] <= 25
    (section,) = train.explain(EQA, tmp_path, tmp_path / "why.html", away=10)
    assert (list(section.figures), list(section.animations)) == (["From above"], ["Its view"])


def test_held_out_houses_are_unseen_and_views_go_with_their_actions(corridor):
    splits = load(EQA(**SMALL), corridor).splits
    houses = [{episode.house for episode in split.source.episodes} for split in splits.values()]
    assert sorted(map(len, houses)) == [1, 1, 3]
    assert len(set.union(*houses)) == 5
    batch = splits["train"][np.arange(12)]
    assert len(set((batch["actions"] >= 0).sum(1))) > 1
    assert ((batch["views"][:, :, 0, 0, 1] == 255) == (batch["actions"] == 3)).all()


def test_folders_of_images_are_read_in_the_order_of_their_numbers(tmp_path):
    (tmp_path / "A").mkdir()
    for number in range(11):
        Image.new("L", (5, 5), number).save(tmp_path / "A" / f"frame{number}.png")
    actions = "Left " * 10 + "STOP"
    (tmp_path / "Train").mkdir()
    (tmp_path / "Train/a.csv").write_text(f"Episode;House;Question;Actions\nA;1;Why?;{actions}\n")
    splits, views = read_episodes(tmp_path, 16)
    assert splits["train"][0].actions == (1,) * 10 + (3,)
    assert views.features[:, 0].tolist() == list(range(11))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"stop"', '"jump"', "line 1: 'jump' is not one of forward"),
        ('"stop"', "3", "line 1: '3' is not one of forward"),
        ('"stop"', '"left"', "line 1: the last action, and no other, must be stop"),
        ('"stop"', '"left", "stop"', "line 1: there are 14 actions, but 13 views"),
        ("e1", "e0", "line 2: the episode e0 is also at"),
        ("e1", "gone", "has no gone.npy"),
    ],
)
def test_bad_episodes_are_named(corridor, old, new, message):
    table = corridor / "episodes.jsonl"
    table.write_text(table.read_text().replace(old, new, 1))
    with pytest.raises(InputError, match=message):
        read_episodes(corridor, 16)


def test_bad_views_and_simulators_are_named(corridor, monkeypatch):
    task = EQA(simulator="corridor:make", **SMALL)
    assert "No test episode has 50 moves" in " ".join(load(task, corridor).notes)
    monkeypatch.setattr(Corridor, "render", lambda *_: np.zeros((1, 4, 4, 3), np.uint8))
    with pytest.raises(InputError, match="render gave 1 views for 2 states"):
        load(task, corridor)
    with pytest.raises(InputError, match="must give an object with start, move"):
        load(EQA(simulator="corridor:other", **SMALL), corridor)
    np.save(corridor / "e4.npy", np.zeros((13, 6, 8, 3)))
    with pytest.raises(InputError, match=r"e4\.npy must give uint8 .* not float64"):
        read_episodes(corridor, 16)


def test_a_split_column_other_names_a_filter_and_a_natural_file(corridor):
    rows = [json.loads(line) for line in (corridor / "episodes.jsonl").read_text().splitlines()]
    (corridor / "episodes.jsonl").unlink()
    for row, split in zip(rows, ["training"] * 5 + ["dev", *["evaluation"] * 4], strict=True):
        row |= {"building": row.pop("house"), "split": split, "sound": row["episode"] != "e0"}
    (corridor / "all.json").write_text(json.dumps(rows[:8]))
    (corridor / "train_more.json").write_text(json.dumps(rows[8:]))
    settings = {"where": "sound=true", "columns": "house=building", "natural": "train_more.json"}
    data = load(EQA(**SMALL, **settings), corridor)
    names = {s: [e.name for e in each.source.episodes] for s, each in data.splits.items()}
    assert names == {
        "train": ["e1", "e2", "e3", "e4"],
        "val": ["e5"],
        "test": ["e6", "e7"],
        "natural": ["e8", "e9"],
    }
    assert data.notes[0] == "train: 4 episodes from all.json."
    assert data.notes[-1].startswith("Not used: e0.npy")
    assert data.splits["natural"][np.arange(2)]["views"][:, -1].min() == 255


def test_questions_in_any_script(corridor):
    table = corridor / "episodes.jsonl"
    table.write_text(table.read_text().replace("Where is <it>?", "灯在哪里"), "utf-8")
    assert load(EQA(**SMALL), corridor).info["words"][2:] == sorted("灯在哪里")
    assert load(EQA(tokenizer="legacy", **SMALL), corridor).info["words"][2:] == ["灯在哪里"]
