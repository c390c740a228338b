"""Work on the workers of a Dask cluster. No other part of Headrace imports Dask.

The client holds only metadata and fitted statistics. Each worker gets a job's subject once, and then tasks
that name rows or earlier results. A worker runs a task as one process would, on its own device and within its
own budget. Every task is safe to repeat, so Dask may run those of a lost worker again.

`executor`, `tasks` and `cluster` can be imported without Dask.
"""
