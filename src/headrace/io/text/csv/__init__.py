"""CSV and TSV files.

One survey of all the bytes validates every line, cuts the files into blocks, and notes the kinds of value
in each column. So types fit the whole data, and any block can then be read on its own: by Headrace's
kernels if it has no quoted field, or else by pyarrow's parser.
"""

from headrace.io.text.csv.source import CsvSource

__all__ = ["CsvSource"]
