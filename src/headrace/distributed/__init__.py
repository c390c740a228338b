"""The ranks of a torch.distributed job, and the collectives between them."""
