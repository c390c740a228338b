"""Ratings joined to tables of films and of users: python side_tables.py FOLDER

Without `headrace.compat.` in its imports, this is a script for NVTabular 23.08.
"""

import os
import sys

import dask.dataframe as dd
import numpy as np

import headrace.compat.nvtabular as nvt
from headrace.compat.merlin.core.dispatch import get_lib
from headrace.compat.merlin.dag.ops.subgraph import Subgraph
from headrace.compat.merlin.io import Dataset
from headrace.compat.merlin.schema import Tags
from headrace.compat.nvtabular import ops

os.chdir(sys.argv[1])

random, GENRES = np.random.RandomState(1), ["comedy", "drama", "horror", "musical", "western"]
films = get_lib().DataFrame({"film": range(12), "year": random.randint(1950, 2020, 12)})
films["genres"] = [GENRES[first % 5 :][: 1 + first % 3] for first in range(12)]
users = get_lib().DataFrame({"user": range(20), "age": random.randint(12, 80, 20)})
users.to_parquet("users.parquet")
ratings = get_lib().DataFrame(
    {
        "user": random.randint(0, 20, 150),
        "film": random.geometric(0.2, 150) % 12,
        "stars": random.randint(1, 6, 150),
    }
)

with_films = ["film"] >> ops.JoinExternal(films, on="film")
with_users = ["user"] >> ops.JoinExternal(Dataset("users.parquet"), on="user")
joined = ["user", "film"] + with_films + with_users  # noqa: RUF005

film_features = (
    (joined["film"] >> ops.Categorify() >> ops.TagAsItemID())
    + (joined["genres"] >> ops.Categorify() >> ops.TagAsItemFeatures())
    + (joined["year"] >> ops.NormalizeMinMax() >> ops.TagAsItemFeatures())
)
user_id = ["user"] >> ops.Categorify(dtype="int32") >> ops.TagAsUserID()
age = joined["age"] >> ops.Bucketize([18, 30, 50]) >> ops.TagAsUserFeatures()
popularity = ["film"] >> ops.JoinGroupby(cont_cols=["stars"], stats=["count", "mean"])
taste = nvt.ColumnSelector(["user"]) >> ops.TargetEncoding(nvt.ColumnSelector(["stars"]), kfold=1, p_smooth=5)
liked = ["stars"] >> ops.LambdaOp(lambda stars: (stars > 3).astype("int8")) >> ops.Rename(name="liked")
target = liked >> ops.AddMetadata(tags=[Tags.TARGET])

workflow = nvt.Workflow(Subgraph("users", user_id) + film_features + age + popularity + taste + target)
dataset = Dataset(dd.from_pandas(ratings, npartitions=2))
features = workflow.fit_transform(dataset)
features.to_parquet("features", out_files_per_proc=1)
workflow.save("workflow")

schema = workflow.output_schema
print("first rows:", features.to_ddf().head(3)["liked"].tolist())
print("rows:", len(features.to_ddf().compute()), "=", sum(len(frame) for frame in features.to_iter()))
print("item columns:", sorted(schema.select_by_tag(Tags.ITEM).column_names))
print("inputs of a model:", sorted(schema.without(["liked"]).column_names))
print("highest film id:", schema["film"].int_domain.max)
print("user columns:", workflow.get_subworkflow("users").output_schema.column_names)
print("genres:", sorted(get_lib().read_parquet("workflow/categories/unique.genres.parquet")["genres"]))
