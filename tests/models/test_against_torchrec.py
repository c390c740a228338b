import pyarrow as pa
import pytest
import torch

import headrace as hr
from tests.models.ranking_rows import ROWS, SCHEMA, batch_on, scrambled

torchrec = pytest.importorskip("torchrec")
published = pytest.importorskip("torchrec.models.dlrm")

# TorchRec knows neither padding nor missing numbers.
WHOLE_ROWS = ROWS.set_column(0, "tags", pa.array([[3, 4], [], [4, 1, 4], None], ROWS["tags"].type))
WHOLE_ROWS = WHOLE_ROWS.set_column(2, "price", ROWS["price"].fill_null(0.7))
SIZES = {"dense_in_features": 2, "dense_arch_layer_sizes": [5, 4], "over_arch_layer_sizes": [7, 6, 1]}


@pytest.mark.parametrize("pooling", ["sum", "mean"])
@pytest.mark.parametrize("kind", ["DLRM", "DCN"])
def test_the_same_weights_give_torchrecs_logits(device, kind, pooling):
    arguments = {"width": 4, "bottom_layers": [5], "top_layers": [7, 6], "pooling": pooling, "plain": True}
    tables = torchrec.EmbeddingBagCollection(hr.torchrec_tables(SCHEMA, width=4, pooling=pooling))
    if kind == "DLRM":
        ours, theirs = hr.models.DLRM(SCHEMA, **arguments), published.DLRM(tables, **SIZES)
    else:
        ours = hr.models.DCN(SCHEMA, cross_layers=3, cross_rank=2, **arguments)
        theirs = published.DLRM_DCN(tables, **SIZES, dcn_num_layers=3, dcn_low_rank_dim=2)
    scrambled(theirs)

    pairs = [
        (ours.embedding.table.weight, torch.cat(list(tables.parameters()))),
        *zip(ours.bottom.parameters(), theirs.dense_arch.parameters(), strict=True),
        *zip(ours.top.parameters(), theirs.over_arch.parameters(), strict=True),
    ]
    for index, layer in enumerate(ours.cross if kind == "DCN" else []):
        cross = theirs.inter_arch.crossnet
        sources = cross.V_kernels[index], cross.W_kernels[index], cross.bias[index]
        pairs += zip(layer.parameters(), sources, strict=True)
    assert len(pairs) == len(list(ours.parameters()))
    with torch.no_grad():
        for target, source in pairs:
            target.copy_(source)

    batch = batch_on(device, WHOLE_ROWS)
    converted = batch.to_torchrec()
    expected = theirs.to(device)(converted.dense_features, converted.sparse_features).squeeze(1)
    assert len(expected.unique()) == 4
    torch.testing.assert_close(ours.to(device)(batch), expected, rtol=1e-5, atol=1e-6)


def test_converting_a_batch_reads_no_value_on_the_host():
    # A meta tensor has a shape and no values, so anything that would wait for a GPU fails.
    ids = batch_on(torch.device("cpu")).to("meta").to_torchrec().sparse_features
    assert isinstance(ids, torchrec.KeyedJaggedTensor)
    assert {key: len(ids[key].values()) for key in ids.keys()} == {"tags": 5, "user": 4, "seen": 5, "item": 4}  # noqa: SIM118


def test_tables_need_cardinalities():
    with pytest.raises(hr.HeadraceError, match="'a' has no cardinality"):
        hr.torchrec_tables(hr.Schema([hr.ColumnSchema("a", pa.int32(), {"categorical"})]))
