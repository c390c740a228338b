"""Constants from the Parquet specification: physical types, page types, encodings and codecs."""

MAGIC = b"PAR1"

PHYSICAL_TYPES = {"BOOLEAN": 0, "INT32": 1, "INT64": 2, "FLOAT": 4, "DOUBLE": 5, "BYTE_ARRAY": 6}

DATA_PAGE, INDEX_PAGE, DICTIONARY_PAGE, DATA_PAGE_V2 = range(4)

PLAIN, PLAIN_DICTIONARY, RLE, BIT_PACKED, RLE_DICTIONARY = 0, 2, 3, 4, 8
OTHER_ENCODINGS = {5: "DELTA_BINARY_PACKED", 6: "DELTA_LENGTH_BYTE_ARRAY", 7: "DELTA_BYTE_ARRAY"}
OTHER_ENCODINGS |= {9: "BYTE_STREAM_SPLIT"}

UNCOMPRESSED, SNAPPY, ZSTD = 0, 1, 6
OTHER_CODECS = {2: "gzip", 3: "lzo", 4: "brotli", 5: "lz4", 7: "lz4_raw"}
