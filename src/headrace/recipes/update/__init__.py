"""`headrace update`: a trained model goes on to learn from new rows."""
