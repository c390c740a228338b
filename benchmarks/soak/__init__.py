"""Score a billion raw rows in one job, and show that its memory stays flat.

The rows are a few generated blocks in a random order. Each small file is a hard link to one block. In the
middle lies one real file of 50 blocks. List lengths are skewed, within a block and between blocks.
"""
