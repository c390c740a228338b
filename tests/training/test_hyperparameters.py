import pytest

from headrace.recipes.features import frequency_threshold
from headrace.recipes.ranking.features import most_ids_per_column
from headrace.tasks.hyperparameters import Choices, validation_steps
from headrace.tasks.ranking import default_hyperparameters


@pytest.mark.parametrize(
    ("rows", "epochs", "batch_size", "threshold"),
    [(1, 30, 16, 2), (10**4, 30, 128, 2), (10**6, 30, 1024, 6), (10**8, 1, 16384, 15), (10**9, 1, 32768, 15)],
)
def test_defaults_follow_the_rows_as_documented(rows, epochs, batch_size, threshold):
    plan = default_hyperparameters(rows, Choices(), validated=True, rows_that_fit=2**20)
    assert (plan.epochs, plan.batch_size, frequency_threshold(rows)) == (epochs, batch_size, threshold)


def test_memory_bounds_the_default_batch_but_not_a_chosen_one():
    assert default_hyperparameters(10**9, Choices(), validated=True, rows_that_fit=512).batch_size == 512
    assert (
        default_hyperparameters(10**9, Choices(batch_size=4096), validated=True, rows_that_fit=512).batch_size
        == 4096
    )


def test_few_epochs_when_nothing_would_stop_them():
    assert default_hyperparameters(1000, Choices(), validated=False, rows_that_fit=512).epochs == 2


@pytest.mark.parametrize(("steps", "validations"), [(1, {1}), (63, {31, 63}), (1000, {250, 500, 750, 1000})])
def test_every_epoch_ends_with_a_validation(steps, validations):
    assert validation_steps(steps, 4) == validations


@pytest.mark.parametrize("budget", [10**8, 10**9, 10**11])
def test_the_table_takes_at_most_a_quarter_of_the_budget(budget):
    bytes_per_row = 17 * 4 + 4 + 4
    assert 26 * most_ids_per_column(26, budget) * bytes_per_row <= budget / 4
