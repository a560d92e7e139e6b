import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.spatial import distance

from cvljax import counterfactual as cf
from tests.helpers import SPLIT, close, normal, on_four_devices

KEY = jax.random.key(0)


def test_flip_finds_a_linear_models_first_crossing():
    ours, theirs = normal(0, 32, 5), normal(1, 32, 5)

    def find(ours, theirs):
        return cf.flip(lambda x: x["image"], {"image": ours}, {"image": theirs})

    found = jax.jit(on_four_devices(find, (SPLIT, SPLIT)))(ours, theirs)
    best = ours.argmax(1)[:, None]
    lead, deficit = (
        np.take_along_axis(ours, best, 1) - ours,
        theirs - np.take_along_axis(theirs, best, 1),
    )
    crossings = np.where(deficit > 0, deficit / (lead + np.abs(deficit) + 1e-12), 0)
    assert found.found.tolist() == (theirs.argmax(1) != ours.argmax(1)).tolist()
    assert 0 < found.found.sum() < 32
    close(found.u, crossings.max(1), atol=2**-12)
    assert (found.answer == np.where(found.found, crossings.argmax(1), best[:, 0])).all()


def test_nearest_matches_scipy_far_from_the_origin():
    queries, real = 1000 + normal(0, 6, 2, 3), 1000 + normal(1, 40, 2, 3)
    index, found = jax.jit(cf.nearest)((queries, np.arange(6)), (real, np.arange(40)))
    expected = distance.cdist(queries.reshape(6, -1), real.reshape(40, -1))
    assert index.tolist() == np.argsort(expected)[:, :4].tolist()
    close(found, np.sort(expected)[:, :4])
    with pytest.raises(ValueError, match="at least k = 41"):
        cf.nearest(queries, real, 41)


def colours(seed, bias, shift=0, size=3000):
    """Each of four questions favours an answer. The image is a noisy view of the right one."""
    rng = np.random.default_rng(seed)
    question = rng.integers(4, size=size)
    answer = (question + shift + (rng.random(size) > bias) * rng.integers(1, 4, size)) % 4
    image = rng.normal(np.eye(4)[answer], 0.55).astype(np.float32)
    return {"question": np.eye(4, dtype=np.float32)[question], "image": image, "answer": answer}


def logits(w, x):
    return x["question"] @ w[0] + x["image"] @ w[1]


def trained(data, objective):
    def predict(w, x, batch):
        scores = logits(w, x)
        loss = optax.softmax_cross_entropy_with_integer_labels(scores, batch["answer"])
        return cf.Prediction(-loss, logits=scores)

    loss = cf.make_loss(lambda w, b: {n: b[n] for n in ("question", "image")}, predict, objective)

    def step(w, key):
        batch = jax.tree.map(lambda x: jax.random.choice(key, x, (64,)), data)
        return w - 0.5 * jax.grad(loss, has_aux=True)(w, cf.init_state(), key, batch)[0], None

    return jax.lax.scan(step, jnp.zeros((2, 4, 4)), jax.random.split(KEY, 400))[0]


@pytest.mark.parametrize(("bias", "verdict"), [(0.8, "shortcut"), (0.25, "none found")])
def test_the_audit_flags_a_model_of_biased_data_and_clears_one_of_unbiased(bias, verdict):
    w, held_out = trained(colours(0, bias), "erm"), colours(1, 0.8)
    inputs = {name: held_out[name] for name in ("image", "question")}
    found, _ = cf.audit(lambda x: logits(w, x), inputs, labels=held_out["answer"], key=KEY)
    assert (found.replaced, found.verdict) == ("image", verdict)


@pytest.mark.wide
def test_discount_trades_a_little_accuracy_for_much_under_a_shift():
    def accuracies(objective):
        w, splits = (
            trained(colours(0, 0.8), objective),
            (colours(1, 0.8), colours(2, 0.8, 1), colours(3, 0.25)),
        )
        return np.array([100 * np.mean(logits(w, x).argmax(1) == x["answer"]) for x in splits])

    same, shifted, balanced = accuracies("discount") - accuracies("erm")
    assert shifted > max(10, -3 * same)
    assert balanced > 5


def test_nan_is_never_a_neighbour_or_a_flip():
    index, found = cf.nearest(
        np.float32([[3.1], [np.nan]]), np.float32([[1e5], [np.nan], [3], [4]]), 2
    )
    assert index[0].tolist() == [2, 3]
    assert np.isnan(found[1]).all()
    flipped = cf.flip(
        lambda x: jnp.log(x["v"]), {"v": np.float32([[1, 2]])}, {"v": np.float32([[-1, 2]])}
    )
    assert np.isnan(flipped.u[0])
    assert not flipped.found[0]
