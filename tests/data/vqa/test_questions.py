import codecs
import gzip
import json

import pytest

from cvljax.data import Selection, open_data
from cvljax.data.vqa import Question, complete_questions, read_questions
from cvljax.train import InputError
from tests.files import vqa_records, write_vqa_cp

TABLE = 'question,answer,image_id\nwhat is it,"cup, pen",image1\nhow many,2,image2\n'


def given(path, **flags):
    with open_data(path, Selection(**flags)) as reading:
        return read_questions(reading)


def read(folder, regroup=False, for_training=True, **flags):
    with open_data(folder, Selection(**flags)) as reading:
        options = {"share": 0.1, "regroup": regroup, "for_training": for_training}
        splits = complete_questions(reading, read_questions(reading), **options)
    return splits, reading.finish(sizes(splits), "questions")


def sizes(splits):
    return {name: len(each) for name, each in splits.items()}


def images(questions):
    return {question.image for question in questions}


def test_vqa_cp_gets_a_validation_split_of_unseen_images(tmp_path):
    write_vqa_cp(tmp_path)
    splits, _ = read(tmp_path)
    assert sizes(splits) == {"train": 54, "val": 6, "test": 20}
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
    assert [q._replace(more={}) for q in given(tmp_path)["train"]] == [
        Question("what is it", "image1", ("cup, pen",), "cup, pen", "other", "what is"),
        Question("how many", "image2", ("2",), "2", "number", "how many"),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TABLE.replace('"', "").encode(), "line 2: 4 fields"),
        (TABLE[:-8].encode(), "line 3: image is missing"),
        (TABLE.replace(",2,", ",#N/A,").encode(), "line 3: the answer is #N/A"),
        (TABLE.replace(",2,", ",#REF!,").encode(), "line 3: the answer is #REF!"),
        (TABLE.replace('pen"', "pen").encode(), "line 2: bad quoting"),
        (TABLE.replace("image_id", "scan").encode(), "the header must name.*--columns image=NAME"),
        (TABLE.replace("many", "mány").encode("latin-1"), "line 3: not UTF-8"),
        (TABLE.encode("utf-16"), "not UTF-8"),
        (TABLE[:25].encode(), "no rows"),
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
    assert notes[3].startswith("254 val questions are about a training image")
    splits, _ = read(shared("data/vqa_v2/with_images"), regroup=True)
    assert sum(len(images(each)) for each in splits.values()) == 2401


@pytest.mark.parametrize("for_training", [True, False])
def test_a_lone_balanced_file_is_the_training_data(tmp_path, for_training):
    rows = [f"why,yes,{image}" for image in range(20)]
    (tmp_path / "vqa_balanced.csv").write_text("\n".join(["question,answer,image_id", *rows]))
    splits, _ = read(tmp_path, for_training=for_training)
    assert sizes(splits) == {"train": 16, "val": 2, "test": 2}


@pytest.mark.parametrize("name", ["image", "img_name", "image_name", "File Name", "image_path"])
def test_the_usual_names_of_the_image_column(tmp_path, name):
    (tmp_path / "q.csv").write_text(TABLE.replace("image_id", name))
    assert images(given(tmp_path)["train"]) == {"image1", "image2"}


def test_columns_of_split_and_type_are_used_and_others_kept(tmp_path):
    rows = ["question,answer,image,Split,question_type,organ", "why so,yes,a,train,Cause,lung"]
    (tmp_path / "q.csv").write_text("\n".join([*rows, "why not,no,b,test,,heart"]))
    [first], [second] = (splits := given(tmp_path)).values()
    assert list(splits) == ["train", "test"]
    assert [q.question_type for q in (first, second)] == ["cause", "why not"]
    assert second.more["organ"] == "heart"
    assert given(tmp_path, columns=["question_type=organ"])["test"][0].question_type == "heart"


@pytest.mark.parametrize(
    "answers", [["a", "b", "b"], [{"answer": x, "answer_confidence": "yes"} for x in "abb"]]
)
def test_a_list_of_answers_as_in_textvqa_and_vizwiz(tmp_path, answers):
    records = [{"image": "1.jpg", "question": "why", "answers": answers}]
    (tmp_path / "train_questions.json").write_text(json.dumps({"data": records}))
    (tmp_path / "test.json").write_text(json.dumps([{"image": "2.jpg", "question": "why"}]))
    [[question]] = given(tmp_path).values()
    assert (question.answers, question.consensus) == (("a", "b", "b"), "b")


def test_val_serves_as_test_beside_unannotated_test_questions(tmp_path):
    for split, ids in {"train": range(30), "val": range(30, 40), "test": range(40, 45)}.items():
        for kind, records in vqa_records(ids).items():
            (tmp_path / f"{split}_{kind}.json").write_text(json.dumps({kind: records}))
    (tmp_path / "test_annotations.json").unlink()
    (tmp_path / "image_info_test2014.json").write_text("{}")
    splits, notes = read(tmp_path)
    assert images(splits["test"]) == set(map(str, range(30, 40)))
    assert notes[2] == "test: 20 questions from val_annotations.json and val_questions.json."
    assert "Not used: test_questions.json, since it has no annotations file." in notes


def test_a_table_beside_official_files_is_a_split_of_its_own(tmp_path):
    write_vqa_cp(tmp_path)
    (tmp_path / "val.csv").write_text(TABLE)
    assert sizes(read(tmp_path)[0]) == {"train": 60, "val": 2, "test": 20}
    natural = read(tmp_path, natural="val.csv")[0]
    assert sizes(natural) == {"train": 54, "val": 6, "test": 20, "natural": 2}
    assert read(tmp_path, regroup=True, natural="val.csv")[0]["natural"] == natural["natural"]


def test_slake_as_it_is(shared):
    splits, notes = read(root := shared("data/slake"), where=["q_lang=en"])
    assert sizes(splits) == {"train": 4918, "val": 1053, "test": 1061}
    assert [len(images(each)) for each in splits.values()] == [450, 96, 96]
    assert any(note.startswith("1 row is left out, since its answer is empty") for note in notes)
    splits, _ = read(shared("data/slake-cp"), natural="val.json", images=root / "imgs.zip")
    assert len(splits["train"]) + len(splits["val"]) in (3842, 3843)
    assert (len(splits["test"]), len(splits["natural"])) == (2137, 1053)
    assert splits["test"][0].image.endswith("/source")
