"""Output folders as Merlin 23.08 lays them out, with the schema in either of its two forms."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr

ROWS = pa.table({"item": [3, 4], "séen": [[3, 0], [4, 5]], "price": [0.5, 1.5], "y": [0, 1], "other": [1, 2]})
JSON = {
    "feature": [
        {
            "name": "item",
            "type": "INT",
            "intDomain": {"name": "item", "max": "5", "isCategorical": True},
            "annotation": {"tag": ["id", "categorical", "item"], "extraMetadata": [{"num_buckets": None}]},
        },
        {
            "name": "séen",
            "valueCount": {"min": "2", "max": "2"},
            "intDomain": {"max": "9", "isCategorical": True},
            "annotation": {"tag": ["list"]},
        },
        {"name": "price", "type": "FLOAT", "annotation": {"tag": ["continuous", 'a "{#']}},
        {"name": "y", "intDomain": {"max": "1"}, "annotation": {"tag": ["target"]}},
        {"name": "absent"},
    ]
}
TEXT = r"""
feature {
  name: "item"  # An older version's compound tag.
  type: INT
  int_domain { name: "item" max: 5 is_categorical: true }
  annotation {
    tag: "item_id"
    tag: "categorical"
    extra_metadata {
      [type.googleapis.com/google.protobuf.Struct] {
        fields { key: "num_buckets" value { null_value: NULL_VALUE } }
      }
    }
  }
}
feature {
  name: "s\303\251en"
  value_count { min: 2 max: 2 }
  int_domain { max: 9 is_categorical: true }
  annotation { tag: "list" extra_metadata { value: "\n\377\000" } }
}
feature { name: "price" annotation { tag: ["continuous", "a \"{#"] } }
feature { name: "y" int_domain { max: 1 } annotation { tag: "target" } }
"""
FORMS = {".merlin/schema.json": json.dumps(JSON), "schema.pbtxt": TEXT}


def merlin_folder(folder, name, text, part="part_0.parquet"):
    for file in (name, part):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(ROWS, folder / part, compression=None)
    for side, content in {name: text, "_metadata.json": "{}", "_file_list.txt": f"1\n{part}\n"}.items():
        (folder / side).write_text(content)
    return folder


@pytest.mark.parametrize("part", ["part_0.parquet", "day=1/part.0.parquet"])
@pytest.mark.parametrize("name", FORMS)
def test_tags_and_cardinalities_are_read(tmp_path, name, part):
    folder = merlin_folder(tmp_path, name, FORMS[name], part)
    for source in (folder, folder / part):
        dataset = hr.Dataset(source, columns=ROWS.column_names)
        assert {each.name: (each.tags, each.cardinality, each.properties) for each in dataset.schema} == {
            "item": ({"categorical", "item_id", "item", "id"}, 6, {}),
            "séen": ({"categorical", "list"}, 10, {"value_count": {"min": 2, "max": 2}}),
            "price": ({"continuous", 'a "{#'}, None, {}),
            "y": ({"target"}, None, {}),
            "other": (set(), None, {}),
        }
        assert dataset.to_arrow().to_pydict() == ROWS.to_pydict()


def test_several_folders_give_the_largest_cardinality(tmp_path):
    merlin_folder(tmp_path / "a", "schema.pbtxt", TEXT)
    merlin_folder(tmp_path / "b", "schema.pbtxt", TEXT.replace("max: 5", "max: 7"))
    assert hr.Dataset(tmp_path).schema["item"].cardinality == 8


def test_a_schema_answers_to_merlins_names(tmp_path):
    schema = hr.Dataset(merlin_folder(tmp_path, "schema.pbtxt", TEXT)).schema
    assert schema.select_by_tag([hr.Tags.TARGET, hr.Tags.ITEM_ID]).column_names == ["item", "y"]
    assert schema.excluding_by_tag("categorical").excluding_by_name("other").column_names == ["price", "y"]
    assert schema.select_by_name("price").column_names == ["price"]


@pytest.mark.parametrize("name", FORMS)
def test_a_damaged_schema_is_named(tmp_path, name):
    with pytest.raises(hr.HeadraceError, match=f"{name} cannot be read as Merlin's schema.*remove it"):
        hr.Dataset(merlin_folder(tmp_path, name, FORMS[name][:150]))
