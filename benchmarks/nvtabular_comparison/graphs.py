"""The graphs, each written once: `ops` is NVTabular's module or Headrace's."""

COUNTS = [f"I{number}" for number in range(1, 14)]
KEYS = [f"C{number}" for number in range(1, 27)]
CRITEO_COLUMNS = ["label", *COUNTS, *KEYS]


def criteo(ops):
    counts = COUNTS >> ops.FillMissing() >> ops.Clip(min_value=0) >> ops.LogOp() >> ops.Normalize()
    return counts + (KEYS >> ops.Categorify()) + (["label"] >> ops.AddTags(["target"]))


def criteo_pruned(ops):
    return KEYS >> ops.Categorify(freq_threshold=3)


def criteo_joint(ops):
    return [["C3", "C4"], ["C19", "C20", "C22"]] >> ops.Categorify()


def criteo_combo(ops):
    return [["C1", "C2"], ["C19", "C22"]] >> ops.Categorify(encode_type="combo")


def criteo_in_parts(ops):
    return ["C3", "C7"] >> ops.Categorify(split_out=3)


def criteo_single_table(ops):
    # With the default out_path, NVTabular leaves these vocabularies out of the saved workflow.
    return ["C1", "C3", "C22"] >> ops.Categorify(single_table=True, out_path="statistics")


def criteo_statistics(ops):
    by_key = ["C9"] >> ops.JoinGroupby(cont_cols=["I2"], stats=["count", "sum", "mean", "std"])
    encoded = ["C2"] >> ops.TargetEncoding("label", kfold=1)
    return by_key + encoded + (["I5"] >> ops.NormalizeMinMax()) + (["I2"] >> ops.Bucketize([0, 5, 100]))


def sessions(ops):
    ids = (["item_id"] >> ops.Categorify() >> ops.TagAsItemID()) + (["user_id"] >> ops.Categorify())
    age = ["timeframe"] >> ops.LogOp() >> ops.Normalize() >> ops.Rename(name="age")
    aggs = {"item_id": ["list", "count", "last"], "user_id": ["first"], "age": ["list", "mean"]}
    columns = ids + age + ["session_id", "timeframe"]
    grouped = columns >> ops.Groupby(groupby_cols=["session_id"], sort_cols=["timeframe"], aggs=aggs)
    latest = grouped["item_id_list", "age_list"] >> ops.ListSlice(-5)
    others = grouped["session_id", "item_id_count", "item_id_last", "user_id_first", "age_mean"]
    return (latest + others) >> ops.Filter(f=lambda frame: frame["item_id_count"] >= 2)


GRAPHS = {
    "criteo": [
        criteo,
        criteo_pruned,
        criteo_joint,
        criteo_combo,
        criteo_in_parts,
        criteo_single_table,
        criteo_statistics,
    ],
    "diginetica": [sessions],
}


def fitted_rows(rows: int) -> int:
    return rows * 3 // 4
