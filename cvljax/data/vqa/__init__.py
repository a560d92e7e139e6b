"""Questions about images, with the images or their region features."""

from cvljax.data.vqa._answers import accuracy, as_set, loosely, normalize
from cvljax.data.vqa._changing_priors import change_priors, group_of
from cvljax.data.vqa._features import read_feature_file
from cvljax.data.vqa._prepared import convert
from cvljax.data.vqa._question import ANSWER_TYPES, Question, Splits, answered
from cvljax.data.vqa._scenes import generate_scenes
from cvljax.data.vqa._skew import KINDS, skew, write_skewed
from cvljax.data.vqa._sources import (
    Found,
    look_up,
    look_up_pictures,
    read_about_images,
    read_asked,
    read_questions,
    read_unlabelled,
)
from cvljax.data.vqa._splits import complete_questions, hold_out, pooled
from cvljax.data.vqa._text_features import TextEncoder, encode_texts, read_text_features
from cvljax.data.vqa._vocabulary import (
    PADDING,
    UNKNOWN,
    encode,
    encode_words,
    list_answers,
    list_words,
)
from cvljax.data.vqa._vqa_json import write_vqa_cp

CONVERTERS = {"vqa": convert}

__all__ = [
    "ANSWER_TYPES",
    "CONVERTERS",
    "KINDS",
    "PADDING",
    "UNKNOWN",
    "Found",
    "Question",
    "Splits",
    "TextEncoder",
    "accuracy",
    "answered",
    "as_set",
    "change_priors",
    "complete_questions",
    "encode",
    "encode_texts",
    "encode_words",
    "generate_scenes",
    "group_of",
    "hold_out",
    "list_answers",
    "list_words",
    "look_up",
    "look_up_pictures",
    "loosely",
    "normalize",
    "pooled",
    "read_about_images",
    "read_asked",
    "read_feature_file",
    "read_questions",
    "read_text_features",
    "read_unlabelled",
    "skew",
    "write_skewed",
    "write_vqa_cp",
]
