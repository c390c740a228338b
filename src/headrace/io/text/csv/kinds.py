"""The kinds of value that a field may hold. Kinds are bits, and a column's are those of all its fields."""

EMPTY = 1 << 0
NULL_WORD = 1 << 1
BOOLEAN = 1 << 2
TEXT = 1 << 3
UNDECIDED = 1 << 4
PADDED = 1 << 5  # Spaces around a value that is not text.
TEXT_NULL = 1 << 6  # One of NULLS_AMONG_TEXT.

INTEGER = 1 << 7
NEGATIVE = 1 << 8  # This and the next two come with INTEGER.
BEYOND_FLOAT64 = 1 << 9
BEYOND_INT64 = 1 << 10
DECIMAL = 1 << 11
BARE_EXPONENT = 1 << 12  # 12345e67, which may as well be hexadecimal.
COMMA = 1 << 13
DOTTED = 1 << 14  # 1.234.567, which may as well be a version.
SURE_POINT = 1 << 15  # 0.5 and 1,234,567 allow one decimal mark. 1.234 and 1,234 allow either.
SURE_COMMA = 1 << 16

DATE = 1 << 17
LOCAL_TIME = 1 << 18
ZONED_TIME = 1 << 19
NANOSECONDS = 1 << 20
DISTANT_YEAR = 1 << 21  # Outside the years that nanoseconds reach.
NOT_ISO = 1 << 22
YEAR_LAST = 1 << 23  # This and the next three come with NOT_ISO.
SHORT_YEAR = 1 << 24
SURE_DAY_FIRST = 1 << 25
SURE_MONTH_FIRST = 1 << 26

# No word of any language, and no country's code. The survey looks for them in fields of up to four bytes.
NULLS_AMONG_TEXT = ("NULL", "null", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "\\N")
# None may end in a digit, which is how the kernels tell them from integers.
NULL_WORDS: tuple[str, ...] = (*NULLS_AMONG_TEXT, "NA", "na", "Null", "None", "none", "NAN", "NaT", "-", "?")
NULL_WORDS += ("#DIV/0!", "#VALUE!", "#NUM!", "#REF!")
