"""Transformers4Rec 23.12's causal model. It reads a `Work` as JSON from stdin, and prints its `Epochs`.

Its pins conflict with Headrace's, so it needs the environment of benchmarks/nvtabular_peer.py, PyTorch, and:

    pip install --no-deps transformers4rec==23.12.0 merlin-models==23.8.1 transformers==4.30.2 \\
      tokenizers==0.13.3 huggingface-hub==0.25.2 accelerate==0.20.3 torchmetrics==1.0.3 setuptools==75.8.0 \\
      safetensors regex requests idna certifi charset-normalizer lightning-utilities

It is spared its own loader and Trainer, and gets the resident batches and the loop of the other peers.
"""

import json
import sys
import warnings
from dataclasses import asdict

import torch

from benchmarks.next_item.peers import Epochs, Work, padded_batches, timed_epochs


def train(work: Work) -> Epochs:
    # It warns at length about the GPU libraries and frameworks that it does not find.
    warnings.simplefilter("ignore")
    import transformers4rec.torch as tr
    from merlin.schema import ColumnSchema, Schema, Tags

    torch.manual_seed(0)
    length = work.max_length + 1
    item = ColumnSchema(
        "item",
        tags=[Tags.ITEM_ID, Tags.ITEM, Tags.ID, Tags.CATEGORICAL, Tags.LIST],
        dtype="int64",
        is_list=True,
        is_ragged=False,
        properties={
            "domain": {"min": 0, "max": work.cardinality - 1},
            "value_count": {"min": length, "max": length},
        },
    )
    inputs = tr.TabularSequenceFeatures.from_schema(
        Schema([item]),
        max_sequence_length=length,
        masking="clm",
        aggregation="concat",
        embedding_dim_default=work.width,
    )
    config = tr.GPT2Config.build(work.width, work.heads, work.layers, length, dropout=work.dropout)
    model = config.to_torch_model(inputs, tr.NextItemPredictionTask(weight_tying=True))
    return timed_epochs(
        work, model, padded_batches(work), lambda ids: model({"item": ids}, training=True)["loss"]
    )


if __name__ == "__main__":
    print(json.dumps(asdict(train(Work(**json.load(sys.stdin))))))
