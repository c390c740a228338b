"""New files are read as those that a model was trained on, unless they prove otherwise."""

import json
import pickle
from datetime import date, datetime

import pyarrow as pa
import pytest

from headrace.io.files import InputFile
from headrace.io.text.opening import open_text
from headrace.io.text.options import TextOptions
from headrace.io.text.settings import VERSION_1_SETTINGS
from tests.io.csv_reading import read, refused

GERMAN = "id;v\n1;1.234,5\n2;2.500\n"


def source_of(folder, content, remembered=None, dtypes=None, **options):
    (folder / "logs").write_bytes(content.encode() if isinstance(content, str) else content)
    return open_text([InputFile.at(folder / "logs")], TextOptions(**options), dtypes or {}, None, remembered)


def after_training(folder, trained, options, content, **new_options):
    settings = source_of(folder, trained, **options).settings()
    assert json.loads(json.dumps(settings)) == settings
    source = source_of(folder, content, settings, **new_options)
    assert pickle.loads(pickle.dumps(source)).settings() == source.settings()
    return source


@pytest.mark.parametrize(
    ("trained", "options", "new", "expected"),
    [
        (GERMAN, {}, "id;v\n1;2.500\n", 2500),
        (GERMAN, {}, "v\n2.500\n", 2500),
        (GERMAN, {}, "id;v\n1;2,500\n", 2.5),
        (GERMAN, {}, "id;v\n1;1.234.567\n", 1234567),
        (GERMAN, {}, '{"v": "2.500"}', 2500),
        (GERMAN, {}, "id,v\n1,2.5\n", 2.5),
        (GERMAN, {}, '{"v": 2.500}', 2.5),
        (GERMAN, {}, "id;v\n1;NA\n", None),
        ("id;v\n0,5;7\n", {}, "id;v\n1;2.500\n", 2500),
        ("id;v\n0,5;7\n", {}, "id,v\n0.5,2.125\n", 2.125),
        ("id;v\n0,5;48.25\n", {}, "id;v\n0,5;2.500\n", 2.5),
        ("id;v\n1;1,234.5\n", {}, "id;v\n1;2,500\n", 2500),
        ("id,v\n1,13/02/2024\n", {}, "id,v\n1,01/02/2024\n", date(2024, 2, 1)),
        ("id,v\n1,02/13/2024\n", {}, "id,v\n1,01/02/24\n", date(2024, 1, 2)),
        ("id,v\n1,13/02/2024\n", {}, "id,v\n1,02/14/2024\n", date(2024, 2, 14)),
        ('{"v": "01/02/2024"}', {"day_first": True}, '{"v": "03/04/2024"}', date(2024, 4, 3)),
        ("id,v\n1,x\n", {"null_words": ["unknown"]}, "id,v\n1,unknown\n", None),
        ("id,v\n1,x\n", {"null_words": []}, "id,v\n1,NULL\n", "NULL"),
        ("id,v\n1,007\n", {}, "id,v\n1,1.50\n", "1.50"),
        ("id,v\n1,x\n", {}, '{"v": 1.50}', "1.50"),
        ("id,v\n1,7\n", {}, '{"v": "12"}', 12),
        ("id, v\n1, x\n", {}, "id,v\n1, Blue mug\n2,x\n", "Blue mug"),
        ("id,v\n1,x\n", {}, "id, v\n1, Blue mug\n", "Blue mug"),
        (
            "id,v\n1,Да\n".encode("cp1251"),
            {"encoding": "cp1251"},
            "id,v\n1,Москва\n".encode("cp1251"),
            "Москва",
        ),
        ("id,v\n1,Да\n".encode("cp1251"), {"encoding": "cp1251"}, "id,v\n1,Москва\n", "Москва"),
        (
            "id,v\n1,x\n".encode("utf-16-le"),
            {"encoding": "utf-16-le"},
            "id,v\n1,é\n".encode("utf-16-le"),
            "é",
        ),
        ("id,v\n1,x\n".encode("utf-16"), {}, "id,v\n1,é\n".encode("cp1252"), "é"),
        ("id v\n1 x\n", {"sep": " "}, "id v\n1 a,b\n", "a,b"),
        ("id v\n1 x\n", {"sep": " "}, "id,v\n1,a b\n", "a b"),
        ("v\nx\n", {"sep": "\t"}, "v\na,b\nc,d\n", "a,b"),
        ("id\tv\n1\tx\n", {"quote": ""}, 'id\tv\n1\t"x"\n', '"x"'),
        ("id\tv\n1\tx\n", {"quote": ""}, 'id,v\n1,"x"\n', "x"),
        ("id,v\n1,x\n", {"quote": "'"}, "id,v\n1,'x'\n", "x"),
        ("id,v\n1,x\n", {"quote": "'"}, 'id,v\n1,"x"\n', "x"),
        ("id,v\n1,x\n", {"escape": "\\"}, 'id,v\n1,"12\\""\n', '12"'),
        ("1,x\n", {"names": ["id", "v"]}, "2,y\n", "y"),
        ("1,x\n", {"names": ["id", "v"]}, "v;id\ny;2\n", "y"),
        ("A,B\n1,x\n", {"names": ["id", "v"], "skip_lines": 1}, "A,B\n2,y\n", "y"),
        ("A,B\n1,x\n", {"names": ["id", "v"], "skip_lines": 1}, "2,y\n3,z\n", "y"),
        ("May\n1,x\n", {"names": ["id", "v"], "skip_lines": 1}, "June\n2,y\n", "y"),
        ("May\nid,v\nx,x\n", {"skip_lines": 1}, "June\nid,v\ny,y\n", "y"),
        ("May\nid,v\nx,x\n", {"skip_lines": 1}, "id,v\ny,y\n", "y"),
    ],
)
def test_a_new_file(tmp_path, device, trained, options, new, expected):
    assert read(after_training(tmp_path, trained, options, new), device)["v"][0].as_py() == expected


def test_an_option_comes_before_what_is_remembered(tmp_path, device):
    source = after_training(tmp_path, GERMAN, {}, "id;v\n1;2.500\n", decimal=".")
    assert read(source, device)["v"].to_pylist() == [2.5]


def test_a_remembered_mark_in_a_file_of_another_form_is_reported(tmp_path):
    assert not after_training(tmp_path, GERMAN, {}, "id;v\n1;2.500\n").warnings
    [(column, message)] = after_training(tmp_path, GERMAN, {}, "id,v\n1,2.500\n").warnings
    assert column == "v"
    assert "--decimal" in message


@pytest.mark.parametrize(
    ("trained", "options", "new", "message"),
    [
        (GERMAN, {}, "id;v\n1;0,5\n2;0.5\n", "no decimal fits all"),
        ("a,b\n13/02/2024,13/02/2024\n", {}, "a,b\n02/13/2024,01/02/2024\n", "--day-first"),
        ("a\n13/02/2024\n", {}, "a\n02/13/24\n", "--day-first"),
        ("1,x\n", {"names": ["id", "v"]}, "1,x,2\n", "that have 2. Give one name for each field in names"),
    ],
)
def test_a_conflict_names_the_option(tmp_path, device, trained, options, new, message):
    with refused(message):
        read(after_training(tmp_path, trained, options, new), device)


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("id, v\n1, Blue mug\n", {}, " Blue mug"),
        ("id,v\n1,Москва\n".encode("cp1251"), {}, "Ìîñêâà"),
        ("id,v\n1,5\n2,gone\n", {"null_words": ["gone"]}, "5"),
        ("v\na::b::c\n", {}, "a::b::c"),
        ('{"v": "2024-10-27T02:30:00.000+02:00"}', {}, "2024-10-27T02:30:00.000+02:00"),
        ('{"v": "14/03/2024"}', {}, "14/03/2024"),
        ('{"v": "2024-03-14T10:00:00+01:00"}', {}, datetime(2024, 3, 14, 9)),
        ('{"v": "2024-03-14"}', {"dtypes": {"v": pa.string()}}, "2024-03-14"),
        ('{"v": "12.5"}', {}, "12.5"),
    ],
)
def test_version_1_reads_as_it_was_trained(tmp_path, device, content, options, expected):
    source = source_of(tmp_path, content, VERSION_1_SETTINGS, **options)
    assert read(source, device)["v"][0].as_py() == expected
    assert (
        read(source_of(tmp_path, content, source.settings(), **options), device)["v"][0].as_py() == expected
    )


@pytest.mark.parametrize(
    "settings",
    [{"version": 3}, {"sep": 5}, {"colour": 1}, {"columns": {"v": {"decimal": ";"}}}, {"columns": []}, 7],
)
def test_damaged_settings_are_refused(tmp_path, settings):
    with refused("The text settings of the model are not valid"):
        source_of(tmp_path, GERMAN, settings)
