from datetime import date
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace.cli.filter_flags import parse_where
from headrace.schema import Schema
from tests.catalogue.shop import ALL, ITEMS, ROWS, assert_best, scores_by_item, trained

COLUMNS = Schema.from_arrow(pa.schema({"price": pa.float32(), "In stock": pa.bool_(), "brand": pa.string()}))


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["PRICE<=-2.5"], [[("price", "<=", Decimal("-2.5"))]]),
        (["'in stock' = yes AND brand <> Levi's"], [[("In stock", "==", True), ("brand", "!=", "Levi's")]]),
        (
            ['brand not in (007, "a, b", null, "null")'],
            [[("brand", "not in", ["007", "a, b", None, "null"])]],
        ),
        (
            ["brand=a or brand is not null", "price in [1]"],
            [
                [("brand", "==", "a"), ("price", "in", [1])],
                [("brand", "not in", [None]), ("price", "in", [1])],
            ],
        ),
    ],
)
def test_where_reads_what_people_type(texts, expected):
    assert parse_where(texts, COLUMNS) == expected


@pytest.mark.parametrize(
    "text",
    ["", "price", "price <", "price => 3", "brand = B and Q", "brand = 'a", "brand in a,", "1 < price < 3"],
)
def test_where_refuses_the_rest_with_examples(text):
    with pytest.raises(hr.HeadraceError, match=r"--where cannot read .* such as"):
        parse_where([text], COLUMNS)


@pytest.fixture
def recommender(headrace, device):
    since = pa.array([date(2024, 1, 1 + n % 28) for n in range(len(ITEMS))])
    recommender = trained("item-knn", device).with_items(ITEMS.append_column("since", since))
    recommender.save("run")
    pyarrow.csv.write_csv(ROWS, "events.csv")
    pyarrow.csv.write_csv(ITEMS.slice(0, 100), "some.csv")
    Path("sold.txt").write_text("\r\n".join(ALL[:20]) + "\n\n")
    return recommender


def test_the_flags_filter_as_the_arguments_do(headrace, recommender):
    flags = "--allow-file some.csv --allow toys-1,gone --allow toys-2 --block-file sold.txt --block garden-2"
    outcome = headrace(
        f'predict run events.csv --out a {flags} --where "stock>0" --where "since < 2024-01-20"'
    )
    assert outcome.status == 0, outcome.err
    assert "does not know 1 of the 103 items of --allow" in outcome.err
    rows = recommender.catalogue.rows.to_pylist()
    passing = {row["item_id"] for row in rows if row["stock"] and row["since"].day < 20}
    passing &= {*ALL[20:101], "toys-1", "toys-2"} - {"garden-2"}
    assert_best(
        pq.read_table("a"), scores_by_item(recommender.predict(ROWS, top_k=1000)), 10, passing.__contains__
    )
    assert headrace('predict run events.csv --out b --allow ""').status == 0
    assert pq.read_table("b")["items"].to_pylist() == [[]] * 13


def test_mistakes_name_their_flag(headrace, recommender):
    Path("bare.csv").write_text("toys-1\ntoys-2\n")
    for flags, message in {
        "--block sold.txt": "Give it with --block-file",
        "--block-file absent.txt": "--block-file cannot read absent.txt",
        "--allow-file bare.csv": "--allow-file needs unless it is a .txt file",
        "--where prise=3": "Did you mean 'price'",
        "--where price=cheap": "--where compares 'price'",
    }.items():
        outcome = headrace(f"predict run events.csv --out a {flags}")
        assert (outcome.status, message in " ".join(outcome.err.split())) == (2, True), outcome.err
    assert not Path("a").exists()
