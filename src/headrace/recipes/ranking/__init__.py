"""The ranking recipe: from raw rows with a 0/1 label to a trained DLRM or DCN."""
