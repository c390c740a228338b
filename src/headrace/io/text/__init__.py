"""CSV, TSV and JSON Lines files, as people save them."""
