"""Visual question answering, as in Abbasnejad et al. (2020) and beyond."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import optax
from flax import nnx
from jax import Array

from cvljax import counterfactual as cf
from cvljax._io.errors import InputError
from cvljax._io.storage import Location
from cvljax.counterfactual._audit.verdicts import FEWEST
from cvljax.data.text import TokenizerName
from cvljax.report import Section
from cvljax.report._audit import Audit
from cvljax.tasks._data_settings import (
    GroupSettings,
    NaturalSettings,
    TableSettings,
    check_fraction,
)
from cvljax.tasks._groups import accuracy_tables, score_groups
from cvljax.tasks._interventions import (
    InterventionSettings,
    check_interventions,
    choose_objective,
    first_state,
)
from cvljax.tasks._methods import list_methods
from cvljax.tasks._optimizer import OptimizerSettings, check_optimizer, make_optimizer
from cvljax.tasks.vqa import (
    _audit,
    _data,
    _encoders,
    _explain,
    _loss,
    _predict,
    _prior,
    _rivals,
    _tuning,
    _unused,
)
from cvljax.tasks.vqa._methods import METHODS, check_method
from cvljax.tasks.vqa._model import Model
from cvljax.train import Advice, Data, Output, Step, Trained
from cvljax.train._task import Rows, as_path, require_positive, require_range

# 30 epochs of VQA-CP v2's 438,000 questions, less the twentieth that is held out.
_PAPER = {
    "steps": 24_390,
    "eval_every": 813,
    "batch_size": 512,
    "algorithm": "adamax",
    "learning_rate": 2e-3,
    "final_rate_share": 1.0,
    "weight_decay": 0.0,
    "hidden": 1024,
    "fusion": 5000,
    "embedding": 300,
    "region_width": 0,
    "attention_dropout": 0.2,
    "region_dropout": 0.0,
    "dropout": 0.5,
    "answer_loss": "sigmoid",
    "image_size": 224,
    "held_out": 0.05,
    "max_words": 14,
    "min_word_count": 1,
    "min_answer_count": 9,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class VQA(OptimizerSettings, InterventionSettings, TableSettings, NaturalSettings, GroupSettings):
    """Answer questions about images without leaning on the question alone."""

    name: ClassVar[str] = "vqa"
    methods, method_help, method_settings = list_methods(METHODS)
    select: ClassVar[str] = "accuracy"
    maximize: ClassVar[bool] = True
    audits_itself: ClassVar[bool] = True
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "quick": {
            "steps": 40,
            "eval_every": 20,
            "batch_size": 32,
            "hidden": 32,
            "embedding": 16,
            "region_width": 16,
            "image_size": 64,
            "examples": 512,
            "fusion": 32,
            "search_steps": 2,
        },
        "pretrained": {
            "method": "rival",
            "image_model": "facebook/dinov2-small",
            "text_model": "sentence-transformers/all-MiniLM-L6-v2",
            "image_size": 224,
            "max_words": 32,
            "mean_words": True,
            "min_answer_count": 1,
            "learning_rate": 1.5e-3,
            "eval_every": 160,
            "hidden": 256,
            "embedding": 128,
            "region_width": 128,
            "dropout": 0.3,
        },
        # Accuracy in distribution would choose early weights, which still lean on the prior.
        "pretrained/rival": {"choose_weights": "last"},
        "paper": _PAPER,
        # The authors' 13 epochs of VQA v2, with one drop to a tenth for their two to a quarter.
        "paper-ban": {
            **_PAPER,
            "model": "ban",
            "steps": 21_400,
            "eval_every": 1647,
            "batch_size": 256,
            "warm_steps": 4940,
            "rate_drops": (16_470,),
            "hidden": 1280,
            "glimpses": 8,
            "attention_dropout": 0.5,
        },
        "paper-pythia": {
            **_PAPER,
            "model": "pythia",
            "steps": 22_000,
            "eval_every": 1000,
            "learning_rate": 0.01,
            "warm_steps": 1000,
            "rate_drops": (15_000, 18_000, 20_000, 21_000),
            "attention_dropout": 0.0,
            "dropout": 0.0,
        },
    }
    queries: ClassVar[Mapping[str, type]] = {
        "predict": _predict.Query,
        "explain": _explain.Query,
    }

    steps: int = 1600
    """The number of updates."""
    batch_size: int = 64
    """Questions per update, over all devices."""
    learning_rate: float = 3e-3
    """The initial learning rate."""
    weight_decay: float = 0.1
    """On the matrices. It is decoupled for adam and adamax, and an L2 penalty for the others."""
    eval_every: int = 100
    """Steps between validations, which compare accuracies."""
    max_gradient_norm: float = 0.25
    """Longer gradients are scaled down to this."""

    # The data.
    images: Path | None = dataclasses.field(default=None, metadata={"inside": True})
    """A folder or zip with the images or their region features, if they are not under --data."""
    encoder: Literal["resnet18", "scratch"] = "resnet18"
    """How plain images become regions: a pretrained ResNet-18, or a small trained encoder."""
    weights: Path | None = None
    """A local model.safetensors of the ResNet-18, or folder of --image-model, for offline use."""
    image_model: str | None = None
    """A frozen DINOv2 or SigLIP in place of the ResNet-18: NAME[@REVISION] on the Hub."""
    grid: int = 4
    """--image-model's patches are averaged into this many rows and columns of regions."""
    text_model: str | None = None
    """A frozen BERT or SigLIP in place of learned word embeddings: NAME[@REVISION] on the Hub."""
    text_weights: Path | None = None
    """A local folder of --text-model, for offline use."""
    tune_image_layers: int = 0
    """How many of --image-model's last layers are trained. It wants an accelerator."""
    tune_text_layers: int = 0
    """How many of --text-model's last layers are trained."""
    tuned_rate_share: float = 0.02
    """Those layers' learning rate, as a share of the others'."""
    question_features: Path | None = None
    """An .npz file with the arrays questions and features, in place of --text-model's."""
    image_size: int = 160
    """The side that plain images are scaled to. The ResNet gives one row of regions per 32."""
    blind: bool = False
    """Give the same network one constant region in place of the image."""
    held_out: float = 0.1
    """The share of the training images for a val or test split that the files lack."""
    regroup: bool = False
    """Pool the given splits and make new ones that share no image."""
    tokenizer: TokenizerName = dataclasses.field(default="unicode", metadata={"absent": "legacy"})
    """How questions are split into words. legacy is for runs stored without this setting."""
    max_words: int = 16
    """The words of a question that are read. A note counts the questions that are longer."""
    min_word_count: int = 2
    """Rarer training words become the unknown word."""
    min_answer_count: int = 2
    """Rarer training answers cannot be predicted, and count as mistakes."""
    glove: Path | None = None
    """A file of word vectors, in GloVe's text format, for the embeddings to start from."""
    fraction: float = 1.0
    """The share of the training images to learn from, with all their questions."""
    examples: int = dataclasses.field(default=12_000, metadata={"generates": True})
    """How many training questions to generate when there is no data folder."""
    noise: float = dataclasses.field(default=0.42, metadata={"generates": True})
    """The standard deviation of the noise on a generated region, whose signal is 1."""
    bias: float | None = dataclasses.field(default=0.8, metadata={"generates": True})
    """How often a generated question has its favourite answer; None for no favourite."""

    # The network.
    model: Literal["updn", "pythia", "ban", "question-only"] = "updn"
    """The network."""
    attention: Literal["softmax", "sparsemax", "latent-region", "latent-set"] = "softmax"
    """A weighted mean of the regions, or an exact sum over which one, or which few, are seen."""
    budget: int = 3
    """latent-set: the most regions in a set."""
    hidden: int = 128
    """The width of the GRU and of UpDn's and BAN's joint layers."""
    fusion: int = 192
    """The width of Pythia's joint layers."""
    glimpses: int = 2
    """The number of BAN's attention maps."""
    embedding: int = 64
    """The width of a word embedding. With --glove it is that file's."""
    mean_words: bool = False
    """The GRU reads only the mean of a question's embeddings, which suits --text-model. BAN
    always reads every word."""
    region_width: int = 64
    """Regions are first projected to this width, which saves time; 0 keeps theirs."""
    region_dropout: float | None = None
    """The regions' dropout rate; by default 0.6 (ResNet), 0.5 (--image-model) or 0."""
    attention_dropout: float = 0.0
    """The dropout rate before the attention scores."""
    dropout: float = 0.5
    """The dropout rate before the answer scores."""
    answer_loss: Literal["softmax", "sigmoid"] = "softmax"
    """Cross-entropy over the answers, or the paper's sum of binary ones, which starts slower."""

    # The methods.
    strength: float | None = None
    """How hard the method works against the prior: by default 0.75 for discount, 0.5 for product
    and rival, 0.03 for lmh, 0.1 for q-adv and 1 for the others. Keep rival's below 1."""
    rivals_by: Literal["wording", "question_type", "answer_type"] | None = None
    """rival: answers are rivals if training questions that have this in common have had both.
    By default it is the first of these that gives any."""
    partners: int = cf.Discount.partners
    """discount: counterfactual images per question."""
    entropy_weight: float = 0.1
    """q-adv: the weight of the difference of entropies."""
    max_power: float = dataclasses.field(default=1.0, metadata={"absent": math.inf})
    """lmh: the bound on the head's learned power. The paper has none, which is inf."""
    decisive: int = cf.CSS.positions
    """css: how many regions or words are hidden."""
    intervene_on: Literal["both", "question", "image"] = "both"
    """counterfactual, posterior and mixup: what is mixed with a partner. css: what is hidden."""
    mix: Literal["words", "encoding"] = "words"
    """Where a question is mixed. After the GRU, the ascent need not run it again."""
    subtract_prior: float = dataclasses.field(default=0.0, metadata={"movable": True})
    """For evaluate and predict: how much of the question's prior to take out, such as 0.5."""

    def __post_init__(self) -> None:
        super().__post_init__()
        counts = ("max_words", "min_word_count", "min_answer_count", "examples")
        require_positive(self, "image_size", "held_out", *counts)
        require_range(self, 0, 1, "held_out")
        require_range(self, 0, math.inf, "noise")
        check_fraction(self.fraction)
        if not 0 <= (self.bias or 0) <= 1:
            raise InputError(f"bias must be in [0, 1], not {self.bias}.")
        if self.image_size % _data.CELL:
            raise InputError(
                f"image_size must be a multiple of {_data.CELL}, not {self.image_size}."
            )
        require_positive(self, "budget", "hidden", "fusion", "glimpses", "embedding")
        require_range(self, 0, math.inf, "region_width")
        require_range(self, 0, 1, "attention_dropout", "dropout")
        if self.region_dropout is not None:
            require_range(self, 0, 1, "region_dropout")
        if self.model == "question-only" and self.attention != "softmax":
            raise InputError("The question-only model attends to nothing. Leave --attention out.")
        if self.model == "ban" and self.attention.startswith("latent"):
            raise InputError(
                "ban attends to pairs of a word and a region, by softmax or sparsemax."
            )
        require_positive(self, "partners", "decisive")
        if not self.max_power > 0:
            raise InputError("max_power must be positive, or inf for no bound.")
        if self.subtract_prior and not _data.reads_images(self):
            raise InputError("This model sees no image, so all that it predicts is the prior.")
        given = () if self.strength is None else ("strength",)
        require_range(self, 0, math.inf, "entropy_weight", "subtract_prior", *given)
        _encoders.check_encoders(self)
        check_optimizer(self)
        check_interventions(self, METHODS)

    def check(self, path: Path | None) -> None:
        check_method(self)

    def load(self, path: Location | None, info: dict[str, Any] | None) -> Data:
        data = _data.load(self, as_path(path), info)
        if info is None:
            data = _rivals.with_rivals(self, _tuning.with_layers(self, data))
        return _prior.with_reference(self, data)

    def build(self, info: dict[str, Any], rngs: nnx.Rngs) -> Model:
        return _loss.build(self, info, rngs)

    def optimizer(self) -> optax.GradientTransformation:
        return _tuning.slowed(self, make_optimizer(self))

    def init_state(self, info: dict[str, Any], key: Array) -> cf.State:
        return first_state(self, METHODS)

    def objective(self) -> cf.Objective:
        """The method's objective. A subclass may give its own, which intervenes on the image."""
        return choose_objective(self, METHODS)

    def loss(self, model: Model, batch: Any, step: Step) -> Output:
        return _loss.loss(self, model, batch, step)

    def evaluate(self, model: Model, batch: Any, step: Step) -> Output:
        return _loss.evaluate(self, model, batch)

    def measure(self, model: Model, split: Any) -> Mapping[str, float]:
        ceiling = 100 * float(split.columns["scores"].max(axis=1).mean(dtype=float))
        found = {"accuracy_ceiling": ceiling} if ceiling < 100 else {}
        if self.subtract_prior:
            found |= _loss.measure(self, _prior.predictor(self, model, split), split)
        return found

    def score_groups(self, model: Any, split: Any) -> Rows:
        cells, columns = [question.cells for question in split.questions], self.group_by
        # Without --group-by, the types of question serve that are large enough to mean something.
        types = collections.Counter(each["question_type"] for each in cells)
        if not columns and sum(count >= FEWEST for count in types.values()) < 2:
            return ()
        model = _prior.predictor(self, model, split)
        rows = score_groups(self, _loss.accuracy, model, split, cells, columns or ["question_type"])
        return [row for row in rows if columns or row["examples"] >= FEWEST]

    def tables(self, model: Any, splits: Mapping[str, Any]) -> Mapping[str, Rows]:
        return accuracy_tables(self, model, splits, "questions")

    def audit(
        self,
        trained: Trained,
        splits: Mapping[str, Any],
        *,
        names: Sequence[str] = (),
        budget: int | None = None,
        seed: int = 0,
    ) -> Audit | None:
        model = _prior.predictor(self, trained.model, next(iter(splits.values())))
        trained = dataclasses.replace(trained, model=model)
        return _audit.audit(self, trained, splits, names, budget=budget, seed=seed)

    def advise(self, audit: Audit | None) -> list[Advice]:
        return _audit.advise(self, audit)

    def unused_settings(self, path: Path | None) -> set[str]:
        return super().unused_settings(path) | _unused.unused(self, path)

    def predict(self, trained: Trained, query: _predict.Query) -> Rows:
        return _predict.predict(self, _prior.for_query(self, trained, query), query)

    def explain(self, trained: Trained, query: _explain.Query) -> list[Section]:
        return _explain.explain(self, trained, query)
