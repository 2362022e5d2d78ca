"""Labels in a table."""

import csv
import io
import os
import unicodedata

import pytest
from harness import QUICK, differences, fill, write_stripes
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from infoprune.stages import run
from infoprune.stages.config.parsing import make_config
from infoprune.stages.data.reading import read_data
from infoprune.stages.data.tables.decoding import MAX_TABLE_BYTES

NAMES = ["NA", "crème, brûlée", "red fox"]
TRUTH = {f"{number:03d}.png": NAMES[number % 3] for number in range(12)}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return fill(tmp_path_factory.mktemp("tables"), ["my photos"], 12, "{:03d}.png")


def labels_of(data, **settings):
    data = read_data(make_config({"data": data, **settings}).dataset, {})
    return {
        split: {
            path.name: data.classes[label]
            for path, label in zip(each.samples.paths, each.labels, strict=True)
        }
        for split, each in data.splits.items()
    }


def written(folder, text, name="labels.csv"):
    (folder / name).write_text(text, "utf-8")
    return folder / name


PATH_FORMS = [
    "my photos/{}.png",
    ".\\my photos\\{}.png",
    "{}.PNG",
    "{}",
    "C:\\Users\\me\\data\\my photos\\{}.png",
    "/elsewhere/my photos/{}.png",
]


@settings(max_examples=100, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    separator=st.sampled_from(",;\t|"),
    header=st.sampled_from([None, ("image", "label"), ("File Name", "CLASS"), ("Foto", "Sorte")]),
    form=st.sampled_from(PATH_FORMS),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    habits=st.sets(
        st.sampled_from(["swap", "title", "gaps", "padding", "spaces", "decomposed", "twice", "index"])
    ),
    rng=st.randoms(),
)
def test_any_way_of_saving_gives_the_same_labels(
    root, separator, header, form, encoding, ending, quoting, habits, rng
):
    rows = [[form.format(name[:3]), label] for name, label in TRUTH.items()]
    rng.shuffle(rows)
    if "decomposed" in habits:
        rows = [[path, unicodedata.normalize("NFD", label)] for path, label in rows]
    rows = ([list(header)] if header else []) + rows
    rows = [row[::-1] for row in rows] if "swap" in habits else rows
    if "index" in habits and header and form != "{}":
        rows = [[number - 1 if number else "", *row] for number, row in enumerate(rows)]
    rows += rows[:1] if header and "twice" in habits else []
    rows = [["Labels of my photos"], [], *rows] if "title" in habits else rows
    rows = [*rows[:4], [], ["", ""], *rows[4:], []] if "gaps" in habits else rows
    rows = [[f" {cell} " for cell in row] for row in rows] if "spaces" in habits else rows
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=ending, quoting=quoting)
    writer.writerows([*row, "", ""] if "padding" in habits else row for row in rows)
    (root / "any.csv").write_bytes(text.getvalue().encode(encoding))
    assert labels_of(root / "any.csv") == {"train": TRUTH}


@pytest.mark.parametrize(
    "line", ["my photos/{} {}", "my photos/{}, {}, 0", "{1}\t{0}", "{},{}.0", "{};{},0", "{} {:.18e}"]
)
def test_lists_with_numbers(root, line):
    text = "\n".join(line.format(name, 100 + NAMES.index(label)) for name, label in TRUTH.items())
    expected = {name: str(100 + NAMES.index(label)) for name, label in TRUTH.items()}
    assert labels_of(written(root, text, "list.txt")) == {"train": expected}


def test_ids_that_a_spreadsheet_took_for_numbers(root):
    text = "sep=;\nid;target\n" + "".join(f"{number};{number % 2}\n" for number in range(12))
    assert labels_of(written(root, text))["train"] == {name: str(int(name[:3]) % 2) for name in TRUTH}


def test_a_split_column(root):
    splits = ["Train", "train", "valid", "test"]
    text = "set,file,breed\n" + "".join(f"{splits[n % 4]},{n:03d}.png,{'abc'[n % 3]}\n" for n in range(12))
    found = labels_of(written(root, text))
    assert (len(found["train"]), found["test"]) == (6, {"003.png": "a", "007.png": "b", "011.png": "c"})


def test_unclear_columns_are_shown_and_can_be_named(root):
    path = written(
        root, "photo,colour,shape\n" + "".join(f"{n:03d}.png,c{n % 2},s{n % 3}\n" for n in range(12))
    )
    with pytest.raises(
        ValueError, match=r"--label-column.*1: photo \('000.png'\), 2: colour \('c0'\), 3: shape"
    ):
        labels_of(path)
    assert labels_of(path, label_column="Shape") == labels_of(path, label_column=3, input_column="1")
    assert labels_of(path, label_column="shape")["train"]["005.png"] == "s2"
    with pytest.raises(ValueError, match="Did you mean colour"):
        labels_of(path, label_column="color")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label\n000.png,a\n\n404.png,b\n002.png,a\n", "line 4: there is no image '404.png'"),
        ("404,b\n001,a\n002,a\n003,c\n", "line 1: there is no image '404'"),
        ("other/000.png,a\n001.png,b\n002.png,b\n", "line 1: there is no image"),
        ("000.png,\n001.png,a\n002.png,b\n003.png,a\n", "line 1: this sample has no label"),
        ("000.png,a\n001.png,b\n000.png,b\n", "line 3: 000.png has another label on line 1"),
        ("000.png,a\n001.png,b,c\n002.png,b\n", "line 2: 3 cells"),
        ("000.png,-2\n001.png,-3\n002.png,2\n", "whole numbers"),
        (
            "file,label,split\n000.png,a,train\n001.png,b,later\n002.png,b,train\n",
            "line 3: the split 'later'",
        ),
        (
            "".join(f"00{n}.png,{n % 2}\n" for n in range(6)) + "006.png,ca. 1\n",
            "line 7: 'ca. 1' is no label",
        ),
        ("000.png,a\n001.png,#N/A\n002.png,a\n", "line 2: '#N/A' is no label"),
        ("id,label\n000,\n001,\n", "has no labels. Add them, or give --task match"),
        ('000.png,a,"dim\n001.png,b,fine\n002.png,a,fine\n', "line 1: .* Close the quotation mark"),
        ('000.png,a,x\n001.png,b,"dim\n002.png,a,x\n003.png,a,dim"\n', "line 2: a quotation mark runs over"),
        ("file,x,y,kind\n000.png,1,1,a\n001.png,2,1,b\n002.png,2,3,a\n", "not clear which column"),
        (
            "file,label,is_valid\n000.png,a,WAHR\n001.png,b,FALSCH\n",
            "line 2: the split 'WAHR' is not true or",
        ),
        ("file,label,mode\n000.png,a,train\n001.png,b,eval\n", "line 3: the split 'eval'"),
        ("\n,\n", "is empty"),
        ("file,label\n", "a header but no samples"),
    ],
)
def test_faults_are_named_with_their_line(root, text, message):
    with pytest.raises(ValueError, match=message):
        labels_of(written(root, text))


def test_another_encoding_and_a_table_past_the_limit(root):
    (root / "latin.csv").write_bytes("000.png,crème\n".encode("cp1252"))
    with pytest.raises(ValueError, match="Save it as UTF-8"):
        labels_of(root / "latin.csv")
    os.truncate(root / "latin.csv", MAX_TABLE_BYTES + 1)
    with pytest.raises(ValueError, match="limit of 256 MiB"):
        labels_of(root / "latin.csv")


def test_ids_that_repeat_between_splits_stay_in_their_own(tmp_path):
    fill(tmp_path, ["train_images", "test_images"])
    written(tmp_path, "id,label\n0,a\n1,b\n2,a\n3,b\n", "train.csv")
    written(tmp_path, "id,label\n0,b\n1,b\n", "test.csv")
    data = read_data(make_config({"data": tmp_path}).dataset, {})
    assert [{path.parent.name for path in each.samples.paths} for each in data.splits.values()] == [
        {"train_images"},
        {"test_images"},
    ]
    written(tmp_path, "id\n0\n1\n", "test.csv")
    with pytest.warns(UserWarning, match="no labels for its test samples"):
        assert set(labels_of(tmp_path)) == {"train"}
    (tmp_path / "train_images/3.png").unlink()
    with pytest.raises(ValueError, match="line 5: there is no image '3'"):
        labels_of(tmp_path)


def test_lists_beside_nested_folders_give_the_finest_labels(tmp_path):
    for split in ("train", "val", "test"):
        fill(tmp_path / split, ["fruit/apple", "fruit/pear", "milk"])
        paths = sorted(path.relative_to(tmp_path) for path in (tmp_path / split).rglob("*.png"))
        written(
            tmp_path, "".join(f"{path}, {n // 4}, {n // 8}\n" for n, path in enumerate(paths)), f"{split}.txt"
        )
    data = read_data(make_config({"data": tmp_path}).dataset, {})
    assert (data.classes, [len(each) for each in data.splits.values()]) == (["0", "1", "2"], [12] * 3)
    assert read_data(make_config({"data": tmp_path, "label_column": 3}).dataset, {}).classes == ["0", "1"]


def test_a_log_beside_class_folders_is_no_list(tmp_path):
    fill(tmp_path / "train", "ab")
    written(tmp_path, "epoch,loss\n11,0.5\n12,0.4\n", "train.csv")
    with pytest.warns(UserWarning, match="folders are read instead"):
        assert set(labels_of(tmp_path)["train"].values()) <= {"a", "b"}


def test_a_table_gives_the_same_run_as_folders(tmp_path):
    photos = write_stripes(tmp_path / "photos", 30, (8, 8))
    table = written(tmp_path, "".join(f"{path.stem},{path.parent.name}\n" for path in photos.glob("*/*")))
    runs = [
        run("resnet20", data, out=tmp_path / f"run-{data.stem}", remove=1, **QUICK)
        for data in (table, photos)
    ]
    assert differences(*runs) == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "000.png red fox train\n001.png Boeing 707 train\n002.png red fox test",
            "red fox|Boeing 707|red fox",
        ),
        ("000 Boeing 707\n001 A320\n002 Boeing 707", "Boeing 707|A320|Boeing 707"),
        ("col1,col2\n000.png,c0\n001.png,c1\n002.png,c0", "c0|c1|c0"),
        ("# a note\n# label,image\n# 1,000.png\n# 2,001.png\n# more\n# 1,002.png", "# 1|# 2|# 1"),
        ("000.png,AB\n001.png,AB-\n002.png,ab", "AB|AB-|AB"),
        ("image,label,dataset,is_test\n000,a,x,no\n001,b,y,no\n002,a,x,yes", "a|b|a"),
        ('image,label,note\n000,a,"two\nlines, really"\n001,b,\n002,a,', "a|b|a"),
    ],
)
def test_rows_that_could_be_misread(root, text, expected):
    found = labels_of(written(root, text))
    assert (
        "|".join(label for _, label in sorted((found["train"] | found.get("test", {})).items())) == expected
    )


def test_word_ids_are_not_taken_for_titles(tmp_path):
    for name in "wxyz":
        fill(tmp_path, ["photos"], 1, f"{name}.png")
    assert len(labels_of(written(tmp_path, "w,ant\nx,bee\ny,cat\nz,cat\n"))["train"]) == 4


def test_ids_beside_names_give_their_order(root):
    path = written(root, "image,class_id,class_name\n000,1,ant\n001,0,bee\n002,1,ant\n")
    assert read_data(make_config({"data": path}).dataset, {}).classes == ["bee", "ant"]


def test_a_table_looks_in_the_folder_of_its_own_name_and_does_not_guess(tmp_path):
    fill(tmp_path, ["train", "holdout"])
    for role in ("test", "val"):
        data = read_data(
            make_config({"data": written(tmp_path, "0.png,a\n1.png,b\n", "holdout.csv")}).dataset, {}, role
        )
        assert {path.parent.name for path in data.splits[role].samples.paths} == {"holdout"}
        with pytest.raises(ValueError, match="could be"):
            read_data(
                make_config({"data": written(tmp_path, "0.png,a\n1.png,b\n", "other.csv")}).dataset, {}, role
            )
