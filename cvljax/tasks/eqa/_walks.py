"""The navigator and the simple agents, in closed loop."""

import dataclasses
import functools
import itertools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from numpy.typing import NDArray

from cvljax._io.errors import InputError
from cvljax.data.episodes import ACTIONS, STOP, Episode
from cvljax.data.text import TOKENIZERS
from cvljax.embodied import Environment
from cvljax.embodied._environment import Agents, Walk, walk
from cvljax.report import Section
from cvljax.report._walks import draw_walk
from cvljax.tasks._apply import warn_of_unknown_words
from cvljax.tasks.eqa._data import (
    Episodes,
    Source,
    encode_questions,
    find_sources,
    generate,
    render,
)
from cvljax.tasks.eqa._navigator import Navigator
from cvljax.train import Trained
from cvljax.train._task import Rows

if TYPE_CHECKING:
    from cvljax.tasks.eqa._task import EQA

_CHUNK = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class Query:
    episode: str = ""
    """Its name, such as test-7; by default the first held-out episode that is long enough."""
    away: int = 30
    """How many steps before the episode's end the agent starts."""
    question: str = ""
    """Another question. Distances are still those to the episode's own target."""
    simulator: str = ""
    """my_module:make, in place of the run's simulator."""


_read = nnx.jit(Navigator.read)


@functools.partial(jax.jit, static_argnums=0)
def _act(graph: Any, state: Any, views: Array, question: Array, last: Array, memory: Array) -> Any:
    model = nnx.merge(graph, state)
    logits, memory = model(model.see(views[:, None]), question, last[:, None], memory)
    return jnp.argmax(logits[:, 0], axis=-1), memory


def _navigators(
    model: Navigator, tokens: NDArray[np.int32], see: Callable[[list[Any]], NDArray[np.uint8]]
) -> Agents:
    """One agent per question, which always takes its likeliest action."""
    question, parts = np.asarray(_read(model, jnp.asarray(tokens))), nnx.split(model)
    last = np.full(len(tokens), len(ACTIONS), np.int32)
    memory = np.zeros((len(tokens), len(model.layers), model.head.in_features), np.float32)

    def act(states: list[Any], going: NDArray[np.int64]) -> NDArray[np.int32]:
        views = see(states)
        # Whole chunks, so that the model compiles once however many agents have stopped.
        for places in np.split(np.arange(len(going)), range(_CHUNK, len(going), _CHUNK)):
            padded = np.resize(places, _CHUNK)
            rows = going[padded]
            found = _act(*parts, views[padded], question[rows], last[rows], memory[rows])
            last[rows], memory[rows] = jax.device_get(found)
        return last[going]

    return act


def _simple_agents() -> dict[str, Agents]:
    rng = np.random.default_rng(0)
    return {
        "random": lambda _, going: rng.integers(STOP, size=len(going)),
        "always forward": lambda _, going: np.zeros_like(going),
    }


def _score(
    task: "EQA", source: Source, agents: Callable[[NDArray[np.int64]], Agents]
) -> dict[str, float]:
    """`agents` makes one agent for each of some episodes."""
    if (environment := source.environment) is None:
        return {}
    lengths = np.array([len(each.actions) for each in source.episodes])
    order, metrics = np.random.default_rng(0).permutation(len(lengths)), dict[str, float]()
    for away in task.distances:
        long = order[lengths[order] > away]
        # Paths to one target merge, and an agent that starts alike ends alike.
        distinct = {_ending(source.episodes[row], away): row for row in long}
        if not len(rows := np.array(list(distinct.values()))[: task.walks]):
            continue
        episodes = [source.episodes[row] for row in rows]
        walks = walk(environment, episodes, away, agents(rows), task.max_actions)
        ends = [_distances(environment, *each) for each in zip(episodes, walks, strict=True)]
        first, last = map(statistics.fmean, zip(*ends, strict=True))
        found = {"d_0": first, "d_T": last, "d_delta": first - last, "walks": float(len(rows))}
        metrics |= {f"{name}_{away}": value for name, value in found.items()}
    return metrics


def measure(task: "EQA", model: Navigator, split: Any) -> Mapping[str, float]:
    def see(states: list[Any]) -> NDArray[np.uint8]:
        return render(task, split.source.environment, states)

    return _score(task, split.source, lambda rows: _navigators(model, split.tokens[rows], see))


def tables(task: "EQA", model: Navigator, splits: Mapping[str, Any]) -> Mapping[str, Rows]:
    rows = []
    for name, split in splits.items():
        assert isinstance(split, Episodes)
        for agent, act in _simple_agents().items() if name != "train" else ():
            found = _score(task, split.source, lambda _: act)  # noqa: B023
            figures = {
                f"{kind}_{away}": found.get(f"{kind}_{away}")
                for kind, away in itertools.product(("d_0", "d_T", "d_delta"), task.distances)
            }
            rows += [{"agent": agent, "split": name, **figures}] if found else []
    return {"Agents that learn nothing": rows}


def _find(task: "EQA", trained: Trained, query: Query) -> tuple[Source, Episode]:
    if query.away < 0:
        raise InputError(f"away may not be negative, as {query.away} is.")
    if trained.data is not None:
        task = dataclasses.replace(task, simulator=query.simulator or task.simulator)
        sources = list(find_sources(task, trained.data, trained.info)[0].values())[::-1]
    else:
        name = query.episode.partition("-")[0]
        sources = [generate(task, name if name in ("train", "val") else "test")]
    for source in sources:
        for episode in source.episodes:
            long = len(episode.actions) > query.away
            if episode.name == query.episode and not long:
                moves = len(episode.actions) - 1
                raise InputError(f"{episode.name} has {moves} moves. Give no more as --away.")
            if query.episode in (episode.name, "") and long:
                return source, episode._replace(question=query.question or episode.question)
    wanted = f"named {query.episode!r}" if query.episode else f"of {query.away} moves or more"
    raise InputError(f"There is no episode {wanted}. One is {sources[0].episodes[0].name}.")


def _try(
    task: "EQA", trained: Trained, query: Query, source: Source, episode: Episode
) -> tuple[dict[str, Any], Sequence[Any], NDArray[np.uint8]]:
    """The row of `predict`, the states and the views."""
    tokens = encode_questions(task, [episode], trained.info)
    warn_of_unknown_words(TOKENIZERS[task.tokenizer].words(episode.question), trained.info)
    first = len(episode.actions) - 1 - query.away
    row: dict[str, Any] = {"episode": episode.name, "question": episode.question}
    if (environment := source.environment) is None:
        # Without a simulator, the agent is shown the recorded views whatever it does.
        views = source.views([(episode.name, first + step) for step in range(query.away + 1)])
        last = np.array([[len(ACTIONS), *episode.actions[first:-1]]])
        model = trained.model
        chosen = model(model.see(views[None]), model.read(tokens), last)[0][0].argmax(-1)
        recorded = _named(episode.actions[first:])
        return {**row, "actions": _named(chosen.tolist()), "recorded": recorded}, (), views
    agent = _navigators(trained.model, tokens, lambda x: render(task, environment, x))
    (own,) = walk(environment, [episode], query.away, agent, task.max_actions)
    start, end = _distances(environment, episode, own)
    row |= {"d_0": start, "d_T": end, "d_delta": start - end, "actions": _named(own.actions)}
    return row, own.states, np.asarray(environment.render(own.states))


def predict(task: "EQA", trained: Trained, query: Query) -> Rows:
    return [_try(task, trained, query, *_find(task, trained, query))[0]]


def explain(task: "EQA", trained: Trained, query: Query) -> list[Section]:
    source, episode = _find(task, trained, query)
    row, states, views = _try(task, trained, query, source, episode)
    text = [f"In {episode.name}, from {query.away} steps away, it takes: {row['actions']}."]
    if states:
        text.append(f"The distance to the target goes from {row['d_0']:g} to {row['d_T']:g}.")
    else:
        text.append(f"It was shown the views of the recorded path: {row['recorded']}.")
    figures, environment = {}, source.environment
    if environment is not None and (draw := getattr(environment, "map", None)):
        steps = range(len(episode.actions) - 1 - query.away, len(episode.actions))
        shortest = draw([environment.start(episode.name, step) for step in steps])
        picture, path, target = draw(states)
        figures["From above"] = draw_walk(picture, path, target, shortest.path)
    return [Section(episode.question, text, figures=figures, animations={"Its view": views})]


def _ending(episode: Episode, away: int) -> tuple[Any, ...]:
    return episode.house, episode.question, episode.actions[-1 - away :]


def _distances(environment: Environment, episode: Episode, own: Walk) -> tuple[float, float]:
    first, last = (float(environment.distance(own.states[place])) for place in (0, -1))
    if not math.isfinite(first + last):
        raise InputError(f"In {episode.name}, the simulator gives the distances {first}, {last}.")
    return first, last


def _named(actions: Sequence[int]) -> str:
    """Such as "left, 3 forward, stop"."""
    runs = [(ACTIONS[action], len(list(run))) for action, run in itertools.groupby(actions)]
    return ", ".join(f"{count} {name}".removeprefix("1 ") for name, count in runs)
