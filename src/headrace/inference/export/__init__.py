"""Exporting a Recommender, so that it runs without Headrace.

- `folder`: the command's function, and the description that it writes.
- `steps`: the workflow as steps of that description. `standalone` is the script that follows them.
- `graphs`, `onnx_ops`: the model as a graph over tensors.
- `verification`: comparing the result with the Recommender, on made-up rows, before it is published.
"""
