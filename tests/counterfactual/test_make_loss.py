import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from scipy import stats

from cvljax import counterfactual as cf
from cvljax import expectation, sparsemax
from cvljax.counterfactual._partners import GlobalBatch
from tests.helpers import SHARED, SPLIT, close, normal, on_four_devices

PARAMS = {"embed": normal(0, 5, 3), "out": normal(1, 3)}
BATCH = {
    "word": np.array([0, 1, 2, 3, 4]),
    "regions": normal(2, 5, 4, 3),
    "sign": np.float32([1, -1, 1, 1, -1]),
}
KEY = jax.random.key(0)


def encode(params, batch):
    return {"question": params["embed"][batch["word"]], "image": batch["regions"]}


def log_prob(params, inputs, batch):
    return jax.nn.log_sigmoid(
        batch["sign"] * ((inputs["question"] + inputs["image"].sum(1)) @ params["out"])
    )


def latent_region(params, inputs, batch):
    """Both halves of the library: the attended region is summed out."""
    probs = sparsemax(jnp.sum(inputs["question"][:, None] * inputs["image"], -1))
    logits = expectation(lambda x, z: jnp.tanh(x[z]) @ params["out"], probs, inputs["image"])
    return jax.nn.log_sigmoid(batch["sign"] * logits)


def run(loss, batch=BATCH, state=None):
    state = cf.init_state() if state is None else state
    (value, (state, info)), grads = jax.value_and_grad(loss, has_aux=True)(
        PARAMS, state, KEY, batch
    )
    return value, grads, state, info


def factual_losses(params, batch=BATCH):
    return -log_prob(params, encode(params, batch), batch)


@pytest.mark.wide
def test_ordinary_steps_alternate_with_eq_4():
    loss = jax.jit(cf.make_loss(encode, log_prob, cf.Posterior()))
    value, _, state, first = run(loss)
    close((value, first.weights), (factual_losses(PARAMS).mean(), np.ones(5)))
    close(state.posterior.correct, np.sum(factual_losses(PARAMS) < np.log(2)))
    value, grads, state, second = run(loss, state=state)
    assert np.abs(second.weights - 1).max() > 0.01
    frozen = jax.value_and_grad(lambda params: jnp.mean(factual_losses(params) * second.weights))
    close((value, grads), frozen(PARAMS))
    close(run(loss, state=state)[3].weights, np.ones(5))


@pytest.mark.wide
@pytest.mark.parametrize("objective", [cf.Posterior(ordinary_steps=0), cf.Mixup(2.0)])
def test_two_examples_are_each_others_partners(objective):
    pair = jax.tree.map(lambda x: x[:2], BATCH)
    value, _, _, info = run(jax.jit(cf.make_loss(encode, log_prob, objective)), pair)
    inputs = encode(PARAMS, pair)
    mixed = cf.intervene(inputs, jax.tree.map(lambda x: x[::-1], inputs), info.u)
    own, losses = -log_prob(PARAMS, mixed, pair), factual_losses(PARAMS, pair)
    if isinstance(objective, cf.Mixup):
        other, u = -log_prob(PARAMS, mixed, {"sign": pair["sign"][::-1]}), info.u["image"]
        close(value, np.mean(u * own + (1 - u) * other))
    else:
        close(value, np.mean(losses * np.minimum(10, np.exp(own - losses))))


@pytest.mark.wide
def test_normalised_weights_are_the_plain_ones_over_their_mean():
    plain, scaled = (
        run(jax.jit(cf.make_loss(encode, log_prob, cf.Posterior(ordinary_steps=0, normalize=on))))
        for on in (False, True)
    )
    mean = plain[3].weights.mean()
    assert abs(mean - 1) > 0.05
    close(scaled[:2], jax.tree.map(lambda x: x / mean, plain[:2]))


@pytest.mark.parametrize(("settings", "least"), [({}, 0.5), ({"keep_larger": False}, 0)])
def test_mixup_keeps_the_larger_share_unless_told_not_to(settings, least):
    batch = jax.tree.map(lambda x: np.concatenate([x] * 80), BATCH)
    loss = jax.jit(cf.make_loss(encode, log_prob, cf.Mixup(1.0, **settings)))
    u = loss(PARAMS, cf.init_state(), KEY, batch)[1][1].u["image"]
    assert stats.kstest(u, stats.uniform(least, 1 - least).cdf).pvalue > 0.01


@pytest.mark.wide
def test_the_search_starts_from_the_posteriors_draw():
    def shares(objective):
        return run(jax.jit(cf.make_loss(encode, log_prob, objective, modalities=["image"])))[3].u

    drawn = shares(cf.Posterior(ordinary_steps=0))
    assert list(drawn) == ["image"]
    # Without the answer's term, a step of the ascent on u^2 multiplies u by 1 + 2 lr.
    found = shares(cf.Counterfactual(ordinary_steps=0, lam=0, lr=0.1, steps=2))
    close(found["image"], np.minimum(drawn["image"] * 1.2**2, 1))


@pytest.mark.wide
@pytest.mark.parametrize(
    ("objective", "model"),
    [
        (cf.Mixup(1.0), log_prob),
        (cf.Discount(), log_prob),
        (cf.Counterfactual(ordinary_steps=0, normalize=True), latent_region),
    ],
)
def test_devices_and_padding_change_nothing(objective, model):
    padded = {name: np.concatenate([x, x[:3]]) for name, x in BATCH.items()}
    padded["regions"][5:] = np.nan
    inner = cf.make_loss(encode, model, objective, axis_name="d")
    sharded = on_four_devices(
        lambda params, state, key, rows: inner(params, state, key, rows[0], where=rows[1]),
        (SHARED, SHARED, SHARED, SPLIT),
        (SHARED, (SHARED, SPLIT)),
    )
    found = run(jax.jit(sharded), (padded, np.arange(8) < 5))
    expected = run(jax.jit(cf.make_loss(encode, model, objective)))
    close(found[:3], expected[:3], atol=1e-5)


@pytest.mark.wide
def test_pmap_gives_the_global_gradient():
    objective = cf.Posterior(ordinary_steps=0)
    loss = cf.make_loss(encode, log_prob, objective, axis_name="d")
    step = jax.pmap(lambda batch: jax.lax.pmean(run(loss, batch)[:2], "d"), "d", backend="cpu")
    found = step(jax.tree.map(lambda x: x[:4].reshape(2, 2, *x.shape[1:]), BATCH))
    whole = jax.tree.map(lambda x: x[:4], BATCH)
    expected = run(jax.jit(cf.make_loss(encode, log_prob, objective)), whole)[:2]
    close(jax.tree.map(lambda x: x[0], jax.device_get(found)), expected, atol=1e-5)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="objective must be one of erm, mixup"):
        cf.make_loss(encode, log_prob, "sgd")
    with pytest.raises(ValueError, match="modalities"):
        run(cf.make_loss(encode, log_prob, modalities=["sound"]))
    with pytest.raises(ValueError, match="modalities="):
        run(cf.make_loss(lambda *a: dict(enumerate(encode(*a).values())), log_prob, "discount"))
    with pytest.raises(ValueError, match="one value per example"):
        run(cf.make_loss(encode, lambda *args: log_prob(*args).mean()))


@pytest.mark.wide
def test_an_nnx_module_with_state_is_updated_by_the_factual_pass_alone():
    rngs, x = nnx.Rngs(0), normal(0, 6, 3)
    norm = nnx.BatchNorm(3, rngs=rngs)
    model = nnx.Sequential(norm, nnx.Dropout(0.5, rngs=rngs), nnx.Linear(3, 1, rngs=rngs))
    loss = cf.make_loss(
        lambda model, batch: {"x": batch},
        lambda model, inputs, batch: jax.nn.log_sigmoid(model(inputs["x"])[:, 0]),
        cf.Counterfactual(ordinary_steps=0, steps=1, lam=0),
    )
    # This prior draws u = 1, so only another dropout mask could change a weight.
    state = cf.init_state(cf.BetaPosterior(1e9, 1e-9))
    _, (_, info) = nnx.jit(nnx.grad(loss, has_aux=True))(model, state, KEY, x)
    close(info.weights, np.ones(6))
    close(norm.mean[...], 0.01 * x.mean(0))


def three_answers(params, inputs, batch):
    logits = inputs["question"] * inputs["image"].sum(1) * params["out"][None]
    answer = batch["word"][:, None] % 3
    return cf.Prediction(
        jnp.take_along_axis(jax.nn.log_softmax(logits), answer, 1)[:, 0], logits=logits
    )


def test_randimg_and_discount_follow_their_formulas_for_two_examples():
    pair = jax.tree.map(lambda x: x[:2], BATCH)

    def predict(params, u):
        inputs = encode(params, pair)
        image = u * inputs["image"] + (1 - u) * inputs["image"][::-1]
        return jax.nn.softmax(three_answers(params, {**inputs, "image": image}, pair).logits)

    def randimg(params):
        return jnp.mean(2 * jnp.diag(predict(params, 0)) - jnp.log(jnp.diag(predict(params, 1))))

    def discount(params, u):
        other = predict(params, u[:, None, None])
        joint = predict(params, 1) * (jax.lax.stop_gradient(other) + 0.02) ** 2
        return jnp.mean(2 * jnp.diag(other) - jnp.log(jnp.diag(joint) / joint.sum(1)))

    def found(objective):
        return run(jax.jit(cf.make_loss(encode, three_answers, objective)), pair)

    close(found(cf.RandImg(2.0))[:2], jax.value_and_grad(randimg)(PARAMS), atol=1e-5)
    value, grads, _, info = found(cf.Discount(2.0))
    slopes = jax.grad(lambda u: jnp.log(jnp.diag(predict(PARAMS, u[:, None, None]))).sum())
    close(info.u, {"image": np.clip(0.2 + 0.1 * (0.4 - slopes(jnp.full(2, 0.2))), 0, 1)})
    close((value, grads), jax.value_and_grad(discount)(PARAMS, info.u["image"]), atol=1e-5)


def test_similar_partners_are_other_real_rows_with_the_same_question():
    question, real = np.arange(16) % 4, np.arange(16) < 12
    index = GlobalBatch(jnp.asarray(real), None).draw_similar(KEY, jnp.eye(4)[question], 2)[:, :12]
    assert (question[index] == question[:12]).all()
    assert (index < 12).all()
    assert all(len({row, *index[:, row].tolist()}) == 3 for row in range(12))


@pytest.mark.parametrize("objective", [cf.Counterfactual(ordinary_steps=0), cf.Discount(steps=10)])
def test_the_ascent_repeats_no_encoder_and_takes_no_parameter_gradient(objective):
    """The encoder is the only sine, and only the weights have the shape (3, 7)."""

    def encoder(w, batch):
        return {"image": jnp.sin(batch @ w @ w.T)}

    loss = cf.make_loss(encoder, lambda w, x, batch: -jnp.tanh(x["image"] @ w).sum(1), objective)
    traced = jax.make_jaxpr(jax.grad(loss, has_aux=True))(
        normal(0, 3, 7), cf.init_state(), KEY, normal(1, 5, 3)
    )

    def equations(jaxpr):
        for equation in jaxpr.eqns:
            yield equation
            for inner in jax.tree.leaves(equation.params):
                yield from equations(inner) if hasattr(inner, "eqns") else ()

    (ascent,) = (
        e for e in equations(traced) if e.primitive.name == "scan" and e.params["length"] == 10
    )
    products = [e for e in equations(ascent.params["jaxpr"]) if e.primitive.name == "dot_general"]
    assert sorted(e.outvars[0].aval.shape[-2:] for e in products) == [(5, 3), (5, 7)]
    assert sum(e.primitive.name == "sin" for e in equations(traced)) == 1


def test_discount_under_sigmoids_is_the_binary_loss_with_offsets():
    pair, labels = jax.tree.map(lambda x: x[:2], BATCH), np.eye(2, 3)

    def predict(params, inputs, batch):
        logits = three_answers(params, inputs, batch).logits
        loss = optax.sigmoid_binary_cross_entropy(logits, labels).sum(1)
        return cf.Prediction(
            jnp.diag(jax.nn.log_sigmoid(logits)), loss, logits=logits, sigmoid=True
        )

    def expected(params):
        inputs = encode(params, pair)
        swapped = {**inputs, "image": inputs["image"][::-1]}
        other = jax.nn.sigmoid(predict(params, swapped, pair).logits)
        offsets = 2 * jax.lax.stop_gradient(jnp.log((other + 0.02) / (1.02 - other)))
        loss = optax.sigmoid_binary_cross_entropy(
            predict(params, inputs, pair).logits + offsets, labels
        )
        return jnp.mean(loss.sum(1) + 2 * jnp.diag(other))

    found = run(jax.jit(cf.make_loss(encode, predict, cf.Discount(2.0, start=0, steps=0))), pair)
    close(found[:2], jax.value_and_grad(expected)(PARAMS), atol=1e-5)


@pytest.mark.parametrize("objective", [cf.RandImg(), cf.Discount(start=0, steps=0)])
def test_a_shorter_partner_replaces_every_region(objective):
    batch = {"image": np.float32([[1, 2, 3, 4], [np.nan, 8, np.nan, 9]]) / 100}
    batch["real"] = ~np.isnan(batch["image"])
    loss = cf.make_loss(
        lambda _, batch: batch,
        lambda _, x, batch: jnp.log(x["image"].sum(1, where=x["real"])),
        objective,
        mask=lambda x: {"image": x["real"]},
    )
    own, other = np.array([0.1, 0.17]), np.array([0.33, 0.06])
    if isinstance(objective, cf.Discount):
        odds = (1 - own) / own * ((1.02 - other) / (other + 0.02)) ** objective.strength
        own = 1 / (1 + odds)
    _, (_, info) = jax.jit(loss)(None, cf.init_state(), KEY, batch)
    close(info.losses, objective.strength * other - np.log(own))
