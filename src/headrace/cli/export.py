"""`headrace export`."""

from typing import Annotated

from typer import Argument, Option

from headrace.cli.options import AllowImports, Overwrite


def export(
    run: Annotated[str, Argument(metavar="DIR", help="The folder that `headrace train` or `update` wrote.")],
    format: Annotated[
        str,
        Option(
            metavar="onnx|pt2|vectors", help="The model with what prepares its inputs, or the items' vectors."
        ),
    ],
    out: Annotated[str, Option(metavar="DIR", help="The folder to write.")],
    overwrite: Overwrite = False,
    allow_imports: AllowImports = False,
) -> None:
    """Write a trained model in a form that runs without Headrace."""
    from headrace.inference.export.folder import export

    export(run, format=format, out=out, overwrite=overwrite, allow_imports=allow_imports)
