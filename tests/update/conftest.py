from tests.cli.conftest import headrace  # noqa: F401
from tests.recipes.conftest import in_an_empty_folder  # noqa: F401
