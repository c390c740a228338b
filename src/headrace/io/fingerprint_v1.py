"""Fingerprints as the first release spelt them, so that what it left unfinished can be resumed.

It keyed a checkpoint's facts by English phrases, and hashed the `repr` of Python objects. Every name and
order below is part of a saved format: never edit one, whatever becomes of the class that it once named.
A field that came later is spelt only when it is not at its default, so old digests hold and a real change
still shows.

>>> options_text({"keep": ("id",), "top_k": 5, "exclude_seen": False, "newer": Default(0)})
"Options(keep=('id',), top_k=5, exclude_seen=False)"
"""

import ast
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from headrace.io.fingerprint import Default, Fingerprint, fields_of, value_of

_CHECKPOINT_FACTS = {
    "the model": ("model", "name"),
    "the seed": ("seed",),
    "the metric to stop by": ("stopping_metric",),
    "the number of training rows": ("train", "rows"),
    "the digest of the training data": ("train", "digest"),
    "the number of validation rows": ("valid", "rows"),
    "the digest of the validation data": ("valid", "digest"),
    "the columns": ("columns",),
}
_ARGUMENT = "the model's "
_COLUMN_FACTS = {
    "the number of ids of ": "cardinalities",
    "the digest of the first values of ": "value_digests",
}

_TEXT_FIELDS = "names sep encoding skip_lines decimal day_first null_words"
_RANKING_FIELDS = "width bottom_layers top_layers dropout pooling plain"
_CONFIGS = {
    "DLRM": ("RankingConfig", _RANKING_FIELDS),
    "DCN": ("DCNConfig", f"{_RANKING_FIELDS} cross_layers cross_rank"),
    "NextItem": (
        "NextItemConfig",
        "item width max_length body layers attention_heads dropout objective mask_probability heads merge",
    ),
}
_NOT_IN_CONFIG = ("item_table", "exclude_seen")
_HEADS = {
    "item": ("NextItemHead", "weight cosine temperature label_smoothing softmax samples"),
    "binary": ("BinaryHead", "column weight"),
    "regression": ("RegressionHead", "column weight"),
}
_OP_FIELDS = {
    "AddMetadata": "tags properties",
    "AddProperties": "properties",
    "AddTags": "tags",
    "Bucketize": "boundaries",
    "Categorify": (
        "freq_threshold max_size num_buckets encode_type name_sep dtype vocabs single_table start_index"
    ),
    "Clip": "min_value max_value",
    "ColumnSimilarity": "left_features right_features metric",
    "Derive": "columns",
    "DifferenceLag": "partition_cols shift",
    "DropLowCardinality": "min_cardinality",
    "FillMedian": "add_binary_cols",
    "FillMissing": "fill_val add_binary_cols",
    "Filter": "f",
    "Groupby": "groupby_cols sort_cols aggs name_sep ascending",
    "HashBucket": "num_buckets",
    "HashedCross": "num_buckets",
    "JoinExternal": "df_ext on how on_ext columns_ext drop_duplicates_ext",
    "JoinGroupby": "cont_cols stats name_sep",
    "LambdaOp": "f dependency label dtype tags properties",
    "ListSlice": "start end pad pad_value pad_side",
    "Normalize": "out_dtype",
    "NormalizeMinMax": "out_dtype",
    "ReduceDtypeSize": "float_dtype",
    "Rename": "f postfix name",
    "TagAsItemFeatures": "tags",
    "TagAsItemID": "tags",
    "TagAsUserFeatures": "tags",
    "TagAsUserID": "tags",
    "TargetEncoding": "target target_mean kfold fold_seed p_smooth out_col out_dtype name_sep",
}


def checkpoint_fingerprint(phrases: Mapping[str, Any]) -> Fingerprint:
    """The fingerprint of a fit, from the `identity` of a version 1 checkpoint."""
    fingerprint: Fingerprint = {"model": {"arguments": {}}, "cardinalities": {}, "value_digests": {}}
    for phrase, fact in phrases.items():
        *parents, key = _path_of(phrase)
        place = fingerprint
        for parent in parents:
            place = place.setdefault(parent, {})
        place[key] = fact
    return fingerprint


def job_digests(fingerprint: Fingerprint, weights: Sequence[tuple[str, str]]) -> dict[str, str | None]:
    """The `identity` of a version 1 job record. `weights` are the names and checksums of the tensors."""
    model, digests = fingerprint["model"], {}
    for name in ("input", "workflow"):
        digests[f"the {name}"] = fingerprint[name] and fingerprint[name]["digest"]
    config = _config_text(model["name"], model["arguments"])
    return digests | {
        "the model": _sha256(f"[{model['name']!r}, {config}, {list(weights)!r}]"),
        "the options": _sha256(options_text(fingerprint["options"])),
    }


def options_text(options: Fingerprint) -> str:
    """The options of a prediction."""
    return _text("Options", "keep top_k exclude_seen", options)


def read_options_text(
    dtypes: Mapping[str, Any], text: Any, filters: Sequence[Sequence[Any]], storage_options: object
) -> str:
    """The options of a Dataset, as a step of its lineage. `text` is a dataclass, and a term is a triple."""
    terms = [
        [
            _Verbatim(f"Term(column={name!r}, operation={sign!r}, value={value!r})")
            for name, sign, value in each
        ]
        for each in filters
    ]
    return (
        f"Options(dtypes={dtypes!r}, text={_text('TextOptions', _TEXT_FIELDS, fields_of(text))}, "
        f"filters={terms!r}, storage_options={storage_options!r})"
    )


def op_arguments(name: str, arguments: Fingerprint) -> dict[str, Any]:
    """Those of a built-in op's arguments that go into the digest of a workflow."""
    return _spelt(_OP_FIELDS.get(name, ""), arguments)


class _Verbatim(str):
    """Text that stands for an object inside the `repr` of a list."""

    __repr__ = str.__str__


def _path_of(phrase: str) -> tuple[str, ...]:
    if phrase.startswith(_ARGUMENT):
        return "model", "arguments", phrase.removeprefix(_ARGUMENT)
    for opening, key in _COLUMN_FACTS.items():
        if phrase.startswith(opening):
            return key, ast.literal_eval(phrase.removeprefix(opening))
    return _CHECKPOINT_FACTS[phrase]


def _config_text(name: str, arguments: Fingerprint | None) -> str:
    if arguments is None:
        return "None"
    if name not in _CONFIGS:
        return _text(name, "", arguments)
    config = {key: fact for key, fact in arguments.items() if key not in _NOT_IN_CONFIG}
    if name == "NextItem":
        config["heads"] = tuple(_Verbatim(_head_text(**head)) for head in value_of(config["heads"]))
    return _text(*_CONFIGS[name], config)


def _head_text(kind: str, **fields: Any) -> str:
    return _text(*_HEADS.get(kind, (kind, "")), fields)


def _text(name: str, fields: str, facts: Fingerprint) -> str:
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in _spelt(fields, facts).items())})"


def _spelt(fields: str, facts: Fingerprint) -> dict[str, Any]:
    first = {key: value_of(facts[key]) for key in fields.split() if key in facts}
    return first | {
        key: facts[key] for key in sorted(facts) if not (key in first or isinstance(facts[key], Default))
    }


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
