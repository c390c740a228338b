"""Publishing an output folder, so that a reader sees all of it or none.

A committer locks the folder, sweeps what killed writers left, stages the new files and commits them.

- `committer`: that sequence, which every kind of output shares.
- `folders`: workflows and models, which are swapped in by one rename and read as one version.
- `store_folders`: the same behind a URL, where readers take the staged files until those are in place.
- `output_committer`, `job_committer`: datasets and predictions. They may be on an object store, which has
  no rename, so a marker file stands in the folder until it is whole.
- `records`: the JSON files that describe all of these, with their checksums.
"""
