"""Hand-worked results of the ops that read or give several columns, or change the rows or the schema."""

import math
from datetime import UTC, date, datetime, timedelta

import numpy as np
import pyarrow as pa

import headrace as hr
from headrace import ops
from tests.ops import own_code
from tests.ops.harness import BIG, NAN, U64, Case

col = hr.col

EVENTS = {"session": [1, 1, 2, 2, 2], "time": [1, 2, 3, 4, 5]}
LATE_EVENTS = {"session": [2, 2, 2], "time": [3, 4, 5]}
SCATTERED = {
    "key": ["b", "a", None, "b", "a", "b"],
    "time": [3, 2, 9, 1, None, 3],
    "x": [1, 2, 3, None, 5, 6],
}
LABELLED = {"key": [*"aabb"], "y": [1, 1, 0, 0]}
PRICES = pa.table(
    {"item": [7, 8, 8, None, 8], "price": [1.5, 2.5, 3.5, 9.5, 2.5], "tags": [["a"], [], None, ["b"], []]}
)
ORDERS = {"item": pa.array([8, 5, 7, None], pa.int32()), "n": [1, 2, 3, 4]}
FEATURES = np.array([[3, 4, 0], [0, 4, 0], [0, 0, 0], [1, 0, 2]])
PAIRS = {"a": [0, 0, 2, 3, None], "b": [0, 1, 1, 0, 1]}
NOON = datetime(2024, 2, 29, 12, 34, 56)
TAGS = {"x": [1]}


def derived(columns, **results):
    """Each result is an expression and its values."""
    expressions = {name: expression for name, (expression, _) in results.items()}
    return Case(ops.Derive(expressions), columns, {name: values for name, (_, values) in results.items()})


def tagged(op, **facts):
    return Case(op, TAGS, TAGS, schema={"x": facts})


TUPLES = {"a": ["y", "x", None, "y", None, "x"], "b": [1.0, 2.0, 2.0, 1.0, NAN, None]}

TABLE_CASES = {
    "function of a frame": Case(
        ["x"]
        >> ops.AddTags(["kept"])
        >> ops.FrameOp(own_code.sum_and_sign, {"sum": "int8", "x": bool}, "time"),
        {"x": [1, 5], "time": [10, None]},
        {"x": [False, True], "sum": [11, None]},
        schema={"sum": {"dtype": pa.int8()}, "x": {"tags": {"kept"}}},
    ),
    "function of all the rows of a key": Case(
        ["time"] >> ops.GroupedFrameOp(own_code.rank_within_key, {"rank": "int32"}, by="key"),
        SCATTERED,
        {"rank": [1, 0, 0, 0, 1, 2]},
    ),
    "functions whose type depends on the values": Case(
        (["size"] >> ops.Clip(max_value=9) >> own_code.named_size >> ops.Categorify())
        + (["day"] >> ops.LambdaOp(own_code.day_of) >> own_code.year_of >> ops.Clip(2000)),
        {"size": [7, 50, 9, 8], "day": ["2024-05-01", "1999-01-02", None, "2025-01-01"]},
        {"size": [4, 3, 3, 1], "day": [2024, 2000, None, 2025]},
    ),
    "a key beside its join comes once, with all its tags": Case(
        (["item"] >> ops.AddTags(["a"]))
        + (["item"] >> ops.JoinExternal(PRICES[:2], "item") >> ops.AddTags(["b"]))
        - "tags",
        ORDERS,
        {"item": [8, 5, 7, None], "price": [2.5, None, 1.5, None]},
        schema={"item": {"tags": {"a", "b"}}},
    ),
    "lists of lists": Case(
        ["key", "tags"] >> ops.Groupby("key", sort_cols="time") >> ops.Rename({"tags_list": "all"}),
        SCATTERED | {"tags": [["p", None], [], ["q"], None, ["r"], ["s"]]},
        {"key": ["a", "b", None], "all": [[[], ["r"]], [None, ["p", None], ["s"]], [["q"]]]},
    ),
    "a slice of lists of lists": Case(
        ops.ListSlice(-2),
        {"x": [[[1], [], [2, 3]], None, [None]]},
        {"x": [[[], [2, 3]], None, [None]]},
    ),
    "rolling": Case(
        ["x"] >> ops.Rolling("key", "time", windows=[2], aggs=["count", "mean"], keep_all=True),
        SCATTERED,
        {"key_x_count_2": [2, 0, 0], "key_x_mean_2": [3.5, None, None]},
        {"key": ["b", "a", "c"], "time": [4, 5, 4]},
    ),
    "history and since last": Case(
        (["x"] >> ops.History("key", "time", length=2)) + ops.SinceLast("key", "time"),
        SCATTERED,
        {"x_history": [[1, 6], [2], []], "key_since_last": [1.0, 3.0, None]},
        {"key": ["b", "a", "c"], "time": [4, 5, 4]},
        schema={"key_since_last": {"tags": {"continuous"}}},
    ),
    "join as of": Case(
        ops.JoinAsOf(pa.table(SCATTERED), on="key", time="time"),
        {"key": ["b", "b", "a"], "time": [2, 3, 1]},
        {"key": ["b", "b", "a"], "time": [2, 3, 1], "x": [None, 6, None]},
    ),
    "compound and further tags": Case(
        (["a"] >> ops.TagAsUserID(["vip"])) + (["b"] >> ops.AddTags([hr.Tags.SESSION, hr.Tags.ID])),
        {"a": [1], "b": [2]},
        {"a": [1], "b": [2]},
        schema={
            "a": {"tags": {"user_id", "user", "id", "vip"}},
            "b": {"tags": {"session_id", "session", "id"}},
        },
    ),
    "combo": Case(
        [["a", "b"], "a"] >> ops.Categorify(encode_type="combo"),
        TUPLES,
        {"a": [4, 3, 1, 4, 1, 3], "a_b": [3, 4, 6, 3, 1, 5]},
        schema={"a_b": {"cardinality": 7, "tags": {"categorical"}}},
    ),
    "combo with settings": Case(
        [["a", "b"]] >> ops.Categorify({"a+b": 2}, encode_type="combo", name_sep="+"),
        TUPLES,
        {"a+b": [3, 2, 2, 1]},
        {"a": ["y", "x", "y", None], "b": [1, 2, None, None]},
    ),
    "combo fitted on nothing": Case(
        [["a", "b"]] >> ops.Categorify(encode_type="combo"),
        {"a": pa.nulls(1), "b": pa.array([None], pa.int8())},
        {"a_b": [2, 1]},
        {"a": ["y", None], "b": [1, None]},
    ),
    "joint vocabs": Case(
        [["a", "b"]] >> ops.Categorify(vocabs={("a", "b"): [2, 1]}),
        {"a": [1, 3], "b": [2, 1]},
        {"a": [4, 2], "b": [3, 4]},
    ),
    "single table": Case(
        (["a", "c"] + (["b"] >> ops.FillMedian())) >> ops.Categorify(vocabs={"c": [9]}, single_table=True),
        {"a": [*"xyy"], "b": [1, None, 3], "c": [7, 7, 7]},
        {"a": [4, 1, 2], "c": [8, 6, 7], "b": [14, 13, 11]},
        {"a": ["x", None, "z"], "b": [3, None, 4], "c": [9, None, 7]},
        schema={name: {"cardinality": 15} for name in "abc"},
    ),
    "where it filled": Case(
        ops.FillMissing(add_binary_cols=True),
        {"x": [1.0, NAN, None], "y": [1, 2, 3]},
        {"x": [1, 0, 0], "y": [1, 2, 3], "x_filled": [False, True, True], "y_filled": [False] * 3},
    ),
    "where the median filled": Case(
        ops.FillMedian(True), [4, None], {"x": [4, 4], "x_filled": [False, True]}
    ),
    "cross": Case(
        ops.HashedCross({("a", "b"): 1000}),
        {"a": [1, 2, None], "b": ["x", None, "x"]},
        {"a_X_b": [own_code.crossed(a, b, 1000) for a, b in [(1, "x"), (2, None), (None, "x")]]},
        schema={"a_X_b": {"cardinality": 1000, "tags": {"categorical"}, "dtype": pa.int32()}},
    ),
    "two crosses": Case(
        [["a", "b"], ["b", "a"]] >> ops.HashedCross(10**6),
        {"a": [1], "b": [2]},
        {"a_X_b": [own_code.crossed(1, 2, 10**6)], "b_X_a": [own_code.crossed(2, 1, 10**6)]},
    ),
    "F10": Case(
        ["key"] >> ops.TargetEncoding("y", p_smooth=2),
        LABELLED,
        {"TE_key_y": [0.75, 0.25, 0.5]},
        {"key": [*"abc"]},
    ),
    "encoding with nulls": Case(
        ["key"] >> ops.TargetEncoding("y", p_smooth=0, out_col="te", out_dtype="float64"),
        {"key": [None, None, 1, 2], "y": [1.0, 3.0, NAN, 8.0]},
        {"te": [2, 2, 4, 8]},
        schema={"te": {"dtype": pa.float64()}},
    ),
    "encoding a pair by a computed target": Case(
        [["key", "y"]]
        >> ops.TargetEncoding(["y"] >> ops.Derive(miss=col("y") == 0), target_mean=0.25, p_smooth=2),
        LABELLED,
        {"TE_key_y_miss": [0.125, 0.25, 0.625]},
        {"key": [*"aab"], "y": [1, 0, 0]},
    ),
    "encoding two targets": Case(
        ["key"] >> ops.TargetEncoding(["y", "z"], kfold=1, p_smooth=0),
        {"key": pa.array([1, 2], pa.duration("s")), "y": [1, 0], "z": [5, 6]},
        {"TE_key_y": [1, 0], "TE_key_z": [5, 6]},
    ),
    "statistics by key": Case(
        ["key"] >> ops.JoinGroupby(["x"], ["count", "sum", "mean", "var", "min", "max"]),
        SCATTERED,
        {
            "key_count": [3, None, 1],
            "key_x_sum": [7, None, 3],
            "key_x_mean": [3.5, None, 3],
            "key_x_var": [12.5, None, None],
            "key_x_min": [1, None, 3],
            "key_x_max": [6, None, 3],
        },
        {"key": ["b", "z", None]},
        schema={"key_x_sum": {"dtype": pa.int64()}, "key_count": {"dtype": pa.int32()}},
    ),
    "counts by pair": Case(
        [["key", "time"]] >> ops.JoinGroupby(name_sep="-"), SCATTERED, {"key-time_count": [2, 1, 1, 1, 1, 2]}
    ),
    "F6": Case(
        [*EVENTS] >> ops.Filter(~col("time").is_in([1, 4])) >> ops.Groupby("session"),
        EVENTS,
        {"session": [1, 2], "time_list": [[2], [3, 5]]},
    ),
    "F7": Case(
        ops.Groupby("session"),
        {"session": [4] * 5, "x": [*"abcde"]},
        {"session": [4], "x_list": [[*"abcde"]]},
    ),
    "groups in time": Case(
        ["key", "x"] >> ops.Groupby("key", "time", ["list", "first", "last", "count"]),
        SCATTERED,
        {
            "key": ["a", "b", None],
            "x_list": [[2, 5], [None, 1, 6], [3]],
            "x_first": [2, None, 3],
            "x_last": [5, 6, 3],
            "x_count": [2, 2, 1],
        },
    ),
    "groups backwards": Case(
        ["time"] >> ops.Groupby("session", "time", {"time": [list, "first", "last"]}, "-", ascending=False),
        EVENTS,
        {"time-list": [[2, 1], [5, 4, 3]], "time-first": [1, 3], "time-last": [2, 5]},
    ),
    "groups of large integers": Case(
        ops.Groupby("key", aggs=["sum", "min", "nunique"]),
        {"key": pa.array([2**64 - 1, 0, 2**64 - 1], U64), "x": [BIG + 2, None, BIG + 1]},
        {"key": [0, 2**64 - 1], "x_sum": [0, 2 * BIG + 3], "x_min": [None, BIG + 1], "x_nunique": [0, 2]},
    ),
    "groups of lists and structs": Case(
        ops.Groupby("key", aggs={"x": ["last", "count"], "y": "first"}),
        {"key": [0.0, NAN, -0.0, None], "x": [[1], [2], [3, 4], None], "y": [{"a": n} for n in range(4)]},
        {"key": [0, NAN], "x_last": [[3, 4], None], "x_count": [2, 1], "y_first": [{"a": 0}, {"a": 1}]},
    ),
    "groups keep what is known of ids": Case(
        (["x"] >> ops.Categorify() >> ops.TagAsItemFeatures()) >> ops.Groupby("key", aggs=["list", "count"]),
        {"key": [1, 1], "x": ["a", "b"]},
        {"x_list": [[3, 4]], "x_count": [2]},
        schema={
            "x_list": {"cardinality": 5, "tags": {"categorical", "item", "list"}},
            "x_count": {"cardinality": None, "tags": {"continuous"}},
        },
    ),
    "lag": Case(
        (["x"] >> ops.DifferenceLag("key", [1, -2])) + "key",
        {"key": ["a", "b", "a", None, "a", None, "b"], "x": [BIG, 5, BIG + 1, 1, BIG + 4, 2, None]},
        {
            "x_difference_lag_1": [None, None, 1, None, 3, None, None],
            "x_difference_lag_-2": [-4, None, None, None, None, None, None],
            "key": ["a", "b", "a", None, "a", None, "b"],
        },
    ),
    "lag of times and floats": Case(
        ["t", "x"] >> ops.DifferenceLag("key"),
        {"key": [1, 1], "t": [NOON, NOON + timedelta(1)], "x": [0.5, 2.0]},
        {"t_difference_lag_1": [None, timedelta(1)], "x_difference_lag_1": [None, 1.5]},
    ),
    "filter": Case(ops.Filter(col("time") > 2), EVENTS, LATE_EVENTS),
    "filter by another column": Case(["x"] >> ops.Filter(col("time") < 3), SCATTERED, {"x": [2, None]}),
    "filter out everything": Case(ops.Filter(col("time") < 0), EVENTS, {"session": [], "time": []}),
    "filter by a function's rows": Case(ops.Filter(own_code.later_rows), EVENTS, LATE_EVENTS),
    "filter by a function's flags": Case(
        ["time"] >> ops.Filter(own_code.is_late), SCATTERED, {"time": [3, 9, 3]}
    ),
    "dropna": Case(
        ops.Dropna(),
        {"x": [1.0, NAN, 3.0, 4.0, 5.0], "y": [[None], [1], None, [], [2]], "z": [{"a": 1}] * 4 + [None]},
        {"x": [1, 4], "y": [[None], []], "z": [{"a": 1}] * 2},
    ),
    "left join": Case(
        ops.JoinExternal(PRICES, "item"),
        ORDERS,
        {
            "item": [8, 8, 8, 5, 7, None],
            "n": [1, 1, 1, 2, 3, 4],
            "price": [2.5, 3.5, 2.5, None, 1.5, 9.5],
            "tags": [[], None, [], None, ["a"], ["b"]],
        },
    ),
    "inner join": Case(
        ["n"] >> ops.JoinExternal(PRICES, "item", "inner", columns_ext=["price"], drop_duplicates_ext=True),
        ORDERS,
        {"n": [1, 1, 3, 4], "price": [2.5, 3.5, 1.5, 9.5]},
    ),
    "a join on distinct keys keeps the rows": Case(
        (
            ["key"]
            >> ops.JoinExternal(pa.table({"k": ["b", "b"], "t": [3, 1]}), ["key", "time"], on_ext=["k", "t"])
        )["t"]
        + "x",
        SCATTERED,
        {"t": [3, None, None, 1, None, 3], "x": SCATTERED["x"]},
    ),
    "join to nothing": Case(
        ["n"] >> ops.JoinExternal(PRICES[:0], "item", columns_ext="price"),
        ORDERS,
        {"n": [1, 2, 3, 4], "price": [None] * 4},
    ),
    "inner product": Case(
        [[*"ab"]] >> ops.ColumnSimilarity(FEATURES, 2 * FEATURES, "inner"),
        PAIRS,
        {"a_b_sim": [50, 32, 0, 6, None]},
    ),
    "cosine": Case(
        [[*"ab"]] >> ops.ColumnSimilarity(FEATURES, metric="cosine"),
        PAIRS,
        {"a_b_sim": [1.0, 0.8, 0, 0.6 / 5**0.5, None]},
    ),
    # The three features weigh ln 2, ln 2 and ln 4.
    "tfidf": Case(
        [[*"ab"]] >> ops.ColumnSimilarity(FEATURES), PAIRS, {"a_b_sim": [1.0, 0.8, 0, 0.6 / 17**0.5, None]}
    ),
    "function of the frame": Case(
        ["x"] >> ops.LambdaOp(own_code.share_of_total, "total", tags=["share"], properties={"unit": 1}),
        {"x": [1, 3], "total": [4, None]},
        {"x": [0.25, None]},
        schema={"x": {"tags": {"share"}, "properties": {"unit": 1}}},
    ),
    "rename by function": Case(ops.Rename(str.upper, "_"), TAGS, {"X": [1]}),
    "rename by dict": Case(ops.Rename({"x": "z"}), {"x": [1], "y": [2]}, {"y": [2], "z": [1]}),
    "rename by postfix": Case(ops.Rename(postfix="_2", name="y"), TAGS, {"x_2": [1]}),
    "rename": Case(ops.Rename(name="y"), TAGS, {"y": [1]}),
    "tags": tagged(ops.AddTags(["target", "mine"]), tags={"target", "mine"}),
    "properties": tagged(ops.AddProperties({"range": (1, 2)}), properties={"range": [1, 2]}),
    "metadata": tagged(ops.AddMetadata(hr.Tags.TARGET, {"a": None}), tags={"target"}, properties={"a": None}),
    "user id": tagged(ops.TagAsUserID(), tags={"user_id", "user", "id"}),
    "item id": tagged(ops.TagAsItemID(), tags={"item_id", "item", "id"}),
    "user features": tagged(ops.TagAsUserFeatures(), tags={"user"}),
    "list lengths": Case(
        ops.ValueCount(),
        {"x": [[1, 2], [3], [4, 5, 6]], "y": [1, 2, 3]},
        {"x": [[1, 2], [3], [4, 5, 6]], "y": [1, 2, 3]},
        schema={"x": {"properties": {"value_count": {"min": 1, "max": 3}}}, "y": {"properties": {}}},
    ),
    "data statistics": Case(
        ops.DataStats(),
        {"x": [1, None, 3, 5], "y": ["ab", "ab", "cd", "ef"]},
        {"x": [1, None, 3, 5], "y": ["ab", "ab", "cd", "ef"]},
        schema={
            "x": {
                "properties": {
                    "stats": {"min": 1, "max": 5, "mean": 3, "std": 2, "null_share": 0.25, "cardinality": 3}
                }
            },
            "y": {
                "properties": {
                    "stats": {"min": 2, "max": 2, "mean": 2, "std": 0, "null_share": 0, "cardinality": 3}
                }
            },
        },
    ),
    "low cardinality": Case(
        (["x", "y"] >> ops.Categorify()) + "z" >> ops.DropLowCardinality() >> ops.ReduceDtypeSize(),
        {"x": [1, 1], "y": [1, 2], "z": [0, 0]},
        {"y": [3, 4], "z": [0, 0]},
    ),
    "arithmetic": derived(
        {"a": [BIG + 1, -7, None], "b": pa.array([0, 2, 1], pa.int8())},
        total=(col("a") + col("b") * 100 - 1, [BIG, 192, None]),
        ratio=(1 / (col("b") + 1), [1, 1 / 3, 0.5]),
        floor=(col("a") // col("b"), [None, -4, None]),
        rest=(col("a") % col("b"), [None, 1, None]),
        opposite=(col("a") // -1, [-BIG - 1, 7, None]),
        power=(2 ** -col("b"), [1, 0.25, 0.5]),
        size=(abs(col("a")), [BIG + 1, 7, None]),
        wave=(col("b").sin() + (col("b") * math.pi).cos(), [1, math.sin(2) + 1, math.sin(1) - 1]),
    ),
    "comparisons": derived(
        {
            "n": [2**53 + 1, -1, None],
            "f": pa.array([2.0**53, 0.1, NAN], pa.float32()),
            "u": pa.array([2**53, 2**64 - 1, 0], U64),
            "s": ["b", "ab", None],
        },
        exact=(col("n") > col("f"), [True, False, None]),
        unsigned=(col("n") < col("u"), [False, True, None]),
        highest=(col("u") == 2**64 - 1, [False, True, False]),
        narrow=(col("f") == 0.1, [False, True, None]),
        fraction=(col("n") >= -0.5, [True, False, None]),
        text=(col("s") < "b", [False, True, None]),
        member=(col("s").is_in({"b", "c"}), [True, False, None]),
        numbers=(col("f").is_in([0.1]) | col("n").is_in([]), [False, True, None]),
    ),
    "logic and nulls": derived(
        {"p": [True, False, None, None], "q": [None, None, None, True], "x": [1.5, NAN, None, -2.5]},
        both=(col("p") & col("q"), [None, False, None, None]),
        either=(col("p") | col("q"), [True, None, None, True]),
        missing=(col("x").is_null(), [False, True, True, False]),
        known=(col("p").is_not_null(), [True, True, False, False]),
        filled=(col("x").fill_null(0), [1.5, 0, 0, -2.5]),
        other=(col("q").fill_null(col("p")), [True, False, None, True]),
        whole=(col("x").cast("int8"), [1, None, None, -2]),
    ),
    "expressions of lists": derived(
        {"x": [[1, None], [], None]},
        length=(col("x").len(), [2, 0, None]),
        doubled=(col("x").fill_null(4) * 2, [[2, 8], [], None]),
    ),
    "expressions of times": derived(
        {
            "t": [NOON, None],
            "seconds": [86_399, -1],
            "d": [date(1999, 12, 31), None],
            "z": pa.array([NOON.replace(tzinfo=UTC), None], pa.timestamp("ms", "Asia/Kathmandu")),
        },
        hour=(col("t").hour(), [12, None]),
        year=(col("seconds").cast("timestamp[s]").year(), [1970, 1969]),
        weekday=(col("d").weekday(), [4, None]),
        local=(col("z").hour() * 100 + col("z").minute(), [1819, None]),
        before=((col("t") < datetime(2024, 3, 1)) & (col("d") == "1999-12-31"), [True, None]),
        since=((col("t") - col("t")).cast("int64"), [0, None]),
    ),
}
