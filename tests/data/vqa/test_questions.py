import codecs
import gzip
import json

import pytest

from cvljax.data._files import File, find_files
from cvljax.data.vqa._question import Question
from cvljax.data.vqa._question_splits import complete_questions, read_listed
from cvljax.data.vqa._question_table import read_question_table
from cvljax.train import InputError
from tests.files import vqa_records, write_vqa_cp

TABLE = 'question,answer,image_id\nwhat is it,"cup, pen",image1\nhow many,2,image2\n'


def read_splits(folder, files, **options):
    given, notes = read_listed(folder, files)
    splits, more = complete_questions(folder, given, **options)
    return splits, notes + more


def read(folder, regroup=False):
    with find_files(folder) as files:
        return read_splits(folder, files, share=0.1, regroup=regroup, for_training=True)


def images(questions):
    return {question.image for question in questions}


def test_vqa_cp_gets_a_validation_split_of_unseen_images(tmp_path):
    write_vqa_cp(tmp_path)
    splits, _ = read(tmp_path)
    assert {name: len(each) for name, each in splits.items()} == {"train": 54, "val": 6, "test": 20}
    assert not images(splits["train"]) & images(splits["val"])
    assert splits["test"][0] == Question(
        "What color is it?", "30", ("red",) * 10, "red", "other", "what color", 300
    )


def test_vqa_v2_under_its_official_names_in_any_order_and_encoding(tmp_path):
    (tmp_path / "cp").mkdir()
    write_vqa_cp(tmp_path / "cp")
    (folder := tmp_path / "v2").mkdir()
    for split, ids in {"train2014": range(30), "val2014": range(30, 40)}.items():
        questions, annotations = vqa_records(ids).values()
        text = json.dumps({"info": {}, "questions": questions}, indent=1).replace("\n", "\r\n")
        name = f"v2_OpenEnded_mscoco_{split}_questions.json"
        (folder / name).write_bytes(codecs.BOM_UTF8 + text.encode())
        packed = gzip.compress(json.dumps({"annotations": annotations[::-1]}).encode())
        (folder / f"v2_mscoco_{split}_annotations.json.gz").write_bytes(packed)
    (folder / "v2_OpenEnded_mscoco_test-dev2015_questions.json").write_text("{}")
    assert read(folder)[0] == read(tmp_path / "cp")[0]
    with pytest.raises(InputError, match="Different files could be the train questions"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("questions", lambda r: r[2].pop("question"), "record 3: question is missing"),
        ("questions", lambda r: r[2].update(question=" "), "record 3: question is empty"),
        ("questions", lambda r: r[2].update(image_id=[1]), r"record 3: image_id cannot be \[1\]"),
        ("questions", lambda r: r.append(r[0]), "record 61: question_id 0 occurs twice"),
        ("questions", lambda r: r.insert(0, 5), "record 1: expected an object"),
        ("questions", lambda r: r.clear(), "has no records"),
        ("annotations", lambda r: r[1].update(answers=[]), "record 2: answers is empty"),
        ("annotations", lambda r: r[1].update(answers=[{}]), "record 2: entry 1 of answers"),
        ("annotations", lambda r: r[1].update(image_id=7), "record 2: image_id is 7"),
        ("annotations", lambda r: r[1].update(answer_type="x"), "record 2: answer_type 'x'"),
    ],
)
def test_a_bad_record_is_named(tmp_path, kind, change, message):
    write_vqa_cp(tmp_path)
    records = vqa_records(range(30))[kind]
    change(records)
    (tmp_path / f"vqacp_v2_train_{kind}.json").write_text(json.dumps(records))
    with pytest.raises(InputError, match=f"train_{kind}.json.*{message}"):
        read(tmp_path)


def test_ids_written_with_a_decimal_point(tmp_path):
    write_vqa_cp(tmp_path)
    expected = read(tmp_path)[0]
    records = vqa_records(range(30))["questions"]
    for record in records:
        record.update(question_id=float(record["question_id"]), image_id=f"{record['image_id']}.0")
    (tmp_path / "vqacp_v2_train_questions.json").write_text(json.dumps(records))
    assert read(tmp_path)[0] == expected


def test_cut_short_and_missing_json_files(tmp_path):
    write_vqa_cp(tmp_path)
    path = tmp_path / "vqacp_v2_test_annotations.json"
    path.write_text(path.read_text()[:-50])
    with pytest.raises(InputError, match=r"test_annotations.json, after record 19: cut short"):
        read(tmp_path)
    path.write_text(json.dumps(vqa_records(range(30, 39))["annotations"]))
    with pytest.raises(InputError, match="record 19: question 390 has no annotation"):
        read(tmp_path)
    path.unlink()
    with pytest.raises(InputError, match="needs the test annotations file"):
        read(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace("\n", "\r"),
        "My questions\n\n" + TABLE.replace("\n", "\n\n,,\n"),
        TABLE.replace("question,answer,image_id", '"Question", ANSWER ,Image ID'),
        "image_id\tanswer\tquestion\tx\nImage1.JPG\tcup, pen\twhat is it\t\nimage2\t2\thow many\t1",
        "question;answer;image_id\nwhat is it;cup, pen;image1\nhow many;2;image2",
    ],
)
def test_ordinary_variations_of_a_table(tmp_path, text):
    (tmp_path / "q.csv").write_bytes(text.encode())
    assert read_question_table(File(tmp_path / "q.csv")) == [
        Question("what is it", "image1", ("cup, pen",), "cup, pen", "other", "what is"),
        Question("how many", "image2", ("2",), "2", "number", "how many"),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TABLE.replace('"', "").encode(), "line 2: 4 fields"),
        (TABLE[:-8].encode(), "line 3: image_id is missing"),
        (TABLE.replace(",2,", ",,").encode(), "line 3: answer is empty"),
        (TABLE.replace('pen"', "pen").encode(), "line 2: bad quoting"),
        (TABLE.replace("image_id", "picture").encode(), "line 1: the header must name"),
        (TABLE.replace("many", "mány").encode("latin-1"), "line 3: not UTF-8"),
        (TABLE.encode("utf-16"), "not UTF-8"),
        (TABLE[:25].encode(), "no questions"),
    ],
)
def test_a_bad_table_is_named(tmp_path, content, message):
    (tmp_path / "q.csv").write_bytes(content)
    with pytest.raises(InputError, match=f"q.csv.*{message}"):
        read(tmp_path)


def test_daquar_uses_its_official_split(shared, tmp_path):
    splits, _ = read(shared("data/daquar"))
    assert (len(splits["train"]) + len(splits["val"]), len(splits["test"])) == (6795, 5673)
    assert sum(len(images(each)) for each in splits.values()) == 1447
    for name in ("data_train.csv", "train_images_list.txt", "test_images_list.txt"):
        (tmp_path / name).symlink_to(shared("data/daquar") / name)
    with pytest.raises(InputError, match=r"needs data_eval\.csv"):
        read(tmp_path)


def test_given_splits_that_share_images_are_flagged_and_can_be_regrouped(shared):
    splits, notes = read(shared("data/vqa_v2/with_images"))
    assert [len(each) for each in splits.values()] == [2880, 527, 190]
    assert notes[0].startswith("254 of 527 val questions")
    splits, _ = read(shared("data/vqa_v2/with_images"), regroup=True)
    assert sum(len(images(each)) for each in splits.values()) == 2401


@pytest.mark.parametrize("for_training", [True, False])
def test_a_lone_balanced_file_is_the_training_data(tmp_path, for_training):
    rows = [f"why,yes,{image}" for image in range(20)]
    (tmp_path / "vqa_balanced.csv").write_text("\n".join(["question,answer,image_id", *rows]))
    with find_files(tmp_path) as files:
        splits, _ = read_splits(
            tmp_path, files, share=0.1, regroup=False, for_training=for_training
        )
    assert {name: len(each) for name, each in splits.items()} == {"train": 16, "val": 2, "test": 2}
