"""Files of labels give each class its own name, or are refused with the cause."""

import sys

import pytest

import depthwise as dw
from depthwise.cli import label_files

WORDS = ["yes", "no", "go on"]


@pytest.fixture
def names(tmp_path):
    def read(suffix, content, count=3):
        path = tmp_path / f"labels.{suffix}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        found = label_files.read(path).for_classes(count)
        return [found.get(index, "") for index in range(count)]

    return read


FORMS = [
    ("txt", "yes\nno\ngo on"),
    ("txt", "\n yes \n\nno\t\n\ngo on\n\n"),
    ("txt", "# Keywords\nyes\n#in order\nno\ngo on\n"),
    ("txt", "yes\nno\ngo on\n\nand 255 is ignored\n"),
    ("txt", "__background__\nyes\nno\ngo on\n"),
    ("txt", "2 go on\n\n0: yes\n1\tno\n"),
    ("txt", "id,name\n0,yes\n1,no\n2,go on\n"),
    ("txt", "{0: 'yes',\n 1: 'no',\n 2: \"go on\"}"),
    ("txt", '["yes",\n"no",\n"go on"]'),
    ("json", '["yes", "no", "go on"]'),
    ("JSON", '{"2": "go on", "0": "yes", "1": "no"}'),
    ("json", '{"go on": 2, "no": 1, "yes": 0}'),
    ("json", '{"0": ["n01", "yes"], "1": ["n02", "no"], "2": ["n03", "go on"]}'),
    ("json", '{"size": 224, "id2label": {"0": "yes", "1": "no", "2": "go on"}, "label2id": {"LABEL_0": 0}}'),
    ("json", '{"categories": [{"id": 1, "name": "no"}, {"id": 0, "name": "yes"}, {"id": 2, "name": "go on"}]}'),
    ("jsonl", '{"id": 2, "name": "go on"}\n{"id": 0, "name": "yes"}\n\n{"id": 1, "name": "no"}\n'),
    ("yaml", "path: data\nnames:\n  0: yes\n  1: no  # a comment\n  2: go on\n"),
    ("yml", "nc: 3\nnames: [yes, no, 'go on']\n"),
    ("yaml", "---\n- yes\n- no\n- go on\n"),
    ("csv", "index,mid,display_name\n0,/m/1,yes\n1,/m/2,no\n2,/m/3,go on\n"),
    ("csv", "ClassId;Sign\n2;go on\n0;yes\n;\n1;no\n"),
    ("csv", "name,output,count\nno,1,50\nyes,0,70\ngo on,2,9\n"),
    ("csv", ",0\n0,yes\n1,no\n2,go on\n"),
    ("csv", 'label\nyes\nno\n"go on"\n'),
    ("csv", "yes,no,go on\n"),
    ("tsv", "no\t1\nyes\t0\ngo on\t2\n"),
    ("pbtxt", "item { id: 1 name: 'no' }\nitem { name: 'yes' id: 0 }\nitem {\n id: 2\n name: 'go on'\n}"),
    ("prototxt", "item { label: 1 name: 'no' } item { label: 0 name: 'yes' } item { label: 2 name: 'go on' }"),
]


@pytest.mark.parametrize(("suffix", "text"), FORMS)
def test_each_form_in_each_encoding(names, suffix, text):
    assert names(suffix, text) == WORDS
    for encoding in ("utf-8", "utf-16-le", "utf-16-be"):
        assert names(suffix, ("\ufeff" + text.replace("\n", "\r\n")).encode(encoding)) == WORDS


@pytest.mark.parametrize(("suffix", "text"), FORMS)
def test_no_form_names_the_classes_of_another_model(names, suffix, text):
    for count in (2, 7):
        with pytest.raises(dw.ArgumentError, match=f"{count} classes"):
            names(suffix, text, count)


@pytest.mark.parametrize(
    "lines",
    [
        ["20 km/h", "100 km/h", "30 km/h"],
        ["1 star", "2 stars", "3 stars", "4 stars", "5 stars"],
        ["0 mm", "1 mm", "2 mm"],
        ["2", "1", "0"],
        ["7 up", "cola", "0.5 l water"],
        ["!", "#", "["],
        ["[blank]", "a", "[unknown]"],
        ["", "café, bar", "", "猫"],
        ["type 0", "type 2", "type 1"],
    ],
)
def test_odd_names_stay_whole(names, lines):
    assert names("txt", "\n".join(lines), len(lines)) == lines


def test_numbers_may_leave_gaps_or_be_names(names):
    label_map = 'item { name: "/m/1" id: 1 display_name: "cat" keypoints { id: 0 } } item { id: 3 name: "dog" }'
    assert names("pbtxt.txt", label_map, 4) == names("txt", "1 cat\n3 dog", 4) == ["", "cat", "", "dog"]
    assert names("yaml", "names: {0: 1, 1: 2, 2: 0}") == ["1", "2", "0"]
    assert names("json", '{"10": 0, "20": 1, "5": 2}') == names("json", "[10, 20, 5]") == ["10", "20", "5"]


@pytest.mark.parametrize(
    ("suffix", "content", "cause"),
    [
        ("txt", "\n# nothing\n", "empty"),
        ("txt", "no\ngo on\n", "2 labels for 3 classes.*background"),
        ("txt", "# Keywords\n\nno\ngo on\n", "2 labels for 3 classes"),
        ("txt", "Keywords\nyes\nno\ngo on\n", "4 labels for 3 classes.*header"),
        ("txt", "1 yes\n2 no\n3 go on\n", "numbered from 1 to 3"),
        ("txt", "0 yes\n2 no\n2 go on\n", "several labels have the number 2"),
        ("txt", "no 1\nyes 0\ngo on 2\n", "end in numbers"),
        ("txt", "thé\ncafé\neau".encode("cp1252"), "UTF-8"),
        ("json", '["yes", "no",', "not valid JSON"),
        ("json", "[" * 5000, "not valid JSON"),
        ("json", "[]", "no labels"),
        ("json", '{"n01": "yes", "n02": "no", "n03": "go on"}', "not the numbers of classes"),
        ("json", '{"0": 1, "1": 2, "2": 0}', "numbers to numbers"),
        ("json", '[["no", 1], ["yes", 0], ["go on", 2]]', "one name for each class"),
        ("yaml", "names: [yes", "not valid YAML"),
        ("csv", "id,train_id,name\n0,2,yes\n1,1,no\n2,0,go on\n", "which columns"),
        ("csv", "en,fr\nyes,oui\nno,non\n", "which columns"),
        ("csv", "id,name\n1,no\n,yes\n2,go on\n", "not a whole number"),
        ("csv", "id,name\n0,yes\n1,no, never\n2,go on\n", "3 columns"),
        ("csv", "id,name\n0,\n1,\n2,\n", "which columns"),
        ("csv", ",\n,\n", "no labels"),
        ("pbtxt", "item { id: one }", "not valid PBTXT"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_unclear_file_is_refused(names, suffix, content, cause):
    with pytest.raises(dw.ArgumentError, match=cause):
        names(suffix, content)


def test_missing_yaml_says_how_to_install_it(names, monkeypatch):
    monkeypatch.setitem(sys.modules, "yaml", None)
    with pytest.raises(dw.Error, match="pip install pyyaml"):
        names("yaml", "[a, b, c]")
