"""The ranking recipe: from raw rows with labels to a trained DLRM, DCN or MMoE."""
