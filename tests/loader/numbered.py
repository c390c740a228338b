"""Files whose rows carry their own numbers, so a batch shows which rows it holds and if they are whole."""

from dataclasses import dataclass
from itertools import accumulate, chain, islice, pairwise

import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import strategies as st

import headrace as hr


def items_of(row):
    return [row + place for place in range(row % 4)]


def numbered_table(rows):
    return pa.table(
        {
            "id": pa.array(rows, pa.int64()),
            "half": pa.array([row / 2 for row in rows], pa.float32()),
            "items": pa.array([items_of(row) for row in rows], pa.list_(pa.int32())),
        }
    )


def write_numbered(folder, file_rows, group_rows=None):
    folder.mkdir(exist_ok=True)
    for number, (start, stop) in enumerate(pairwise(accumulate(file_rows, initial=0))):
        path = folder / f"part-{number}.parquet"
        pq.write_table(numbered_table(range(start, stop)), path, row_group_size=group_rows)
    return folder


def numbered(folder, file_rows, device, group_rows=None):
    return hr.Dataset(write_numbered(folder, file_rows, group_rows), device=device)


def damage_first_page(path, column=0):
    chunk = pq.read_metadata(path).row_group(0).column(column)
    with path.open("r+b") as file:
        file.seek(chunk.dictionary_page_offset or chunk.data_page_offset)
        file.write(b"\xff" * 24)


def ids_of(batch):
    """The batch's row numbers, once its other columns are seen to belong to them."""
    ids = batch["id"].tolist()
    assert batch.num_rows == len(ids)
    assert batch["half"].tolist() == [row / 2 for row in ids]
    assert batch["items"].tolist() == [items_of(row) for row in ids]
    return ids


def steps_of(loader, count=None):
    return [ids_of(batch) for batch in islice(loader, count)]


def flat(lists):
    return list(chain.from_iterable(lists))


def rank_loaders(dataset, batch_size, world_size, **options):
    return [
        hr.Loader(dataset, batch_size, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]


@dataclass(frozen=True)
class Layout:
    file_rows: list[int]
    group_rows: int

    @property
    def rows(self):
        return sum(self.file_rows)

    def dataset(self, tmp_path_factory, device):
        return numbered(tmp_path_factory.mktemp("rows"), self.file_rows, device, self.group_rows)


layouts = st.builds(Layout, st.lists(st.integers(0, 60), min_size=1, max_size=4), st.integers(3, 70))
order_options = st.fixed_dictionaries(
    {
        "shuffle": st.sampled_from([True, False]),
        "seed": st.integers(0, 2**40),
        "shuffle_window": st.sampled_from([24, 7, 50, None]),
        "cache": st.booleans(),
        # Under this limit windows are read in parts.
        "memory_limit": st.sampled_from([None, "2MB"]),
    }
)
