"""Peak memory and time under a budget that is a tenth of the data."""
