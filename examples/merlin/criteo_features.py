"""Click logs in Criteo's layout, from text to Parquet and then to features: python criteo_features.py FOLDER

Without `headrace.compat.` in its imports, this is a script for NVTabular 23.08.
"""

import os
import sys

import numpy as np
import pandas as pd

import headrace.compat.nvtabular as nvt
from headrace.compat.merlin.schema.tags import Tags
from headrace.compat.nvtabular.ops import AddTags, Categorify, Clip, FillMissing, LogOp, Normalize

COUNTS, IDS = ["I1", "I2", "I3"], ["C1", "C2", "C3"]
os.chdir(sys.argv[1])

# Made-up logs: a label, counts with gaps, and ids in hexadecimal.
random = np.random.RandomState(0)
for day in range(3):
    logs = pd.DataFrame({"label": random.randint(0, 2, 80)})
    for name in COUNTS:
        logs[name] = pd.Series(random.geometric(0.1, 80) - 3, dtype="Int64").mask(random.rand(80) < 0.2)
    for name in IDS:
        logs[name] = [f"{0xA0000 + 7919 * rank:08x}" for rank in random.geometric(0.3, 80)]
    logs.to_csv(f"day_{day}.csv", sep="\t", header=False, index=False)

text = nvt.Dataset(
    [f"day_{day}.csv" for day in range(3)],
    engine="csv",
    names=["label", *COUNTS, *IDS],
    sep="\t",
    dtypes={"label": np.int32, **dict.fromkeys(COUNTS, np.float32), **dict.fromkeys(IDS, "hex")},
)
text.to_parquet("raw", preserve_files=True)

normalize = Normalize()
counts = COUNTS >> FillMissing() >> Clip(min_value=0) >> LogOp >> normalize
ids = IDS >> Categorify(freq_threshold=3)
label = ["label"] >> AddTags([Tags.TARGET, Tags.BINARY_CLASSIFICATION])
workflow = nvt.Workflow(ids + counts + label)

train = nvt.Dataset(["raw/day_0.parquet", "raw/day_1.parquet"], engine="parquet", part_size="100MB")
valid = nvt.Dataset("raw/day_2.parquet", engine="parquet", part_size="100MB")
workflow.fit(train)

layout = {"cats": IDS, "conts": COUNTS, "labels": ["label"]}
dtypes = dict.fromkeys([*COUNTS, "label"], np.float32)
workflow.transform(train).to_parquet("train", shuffle=nvt.io.Shuffle.PER_PARTITION, dtypes=dtypes, **layout)
workflow.transform(valid).to_parquet(output_path="valid", dtypes=dtypes, **layout)
workflow.save("workflow")

print("embeddings:", nvt.ops.get_embedding_sizes(ids))
print("means:", {name: round(mean, 4) for name, mean in normalize.means.items()})
print("validation rows:", len(pd.read_parquet("valid/part_0.parquet")))

serving = nvt.Workflow.load("workflow").remove_inputs(["label"])
print("a request has:", sorted(serving.input_dtypes))
