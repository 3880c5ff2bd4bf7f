"""Strings, Unicode, hashes and crosses."""

import base64

import numpy as np
import tensorflow as tf

from .draw import Arguments, Draw, inputs, ops, text

PIECES = ["a", "b", "Ab", "ab", " ", "  ", ",", "\t", "\n", "1", "42", "é", "É", "ß", "Σ", "İ", "語", "😀", ".", "-", "[", "\\"]
DAMAGE = [b"\xff", b"\xc3", b"\xe8\xaa", b"\x80", b"\xed\xa0\x80", b"\x01"]
PATTERNS = ["a", "a*", "a|ab", "(a)(b)?", r"\w+", r"\s+", r"\d", r"\b", "^", "$", ".", ".*", "(?i)ab|é", r"[^\pL]", ""]
PATTERNS += ["[[:punct:]]", r"[!\"#$%&()\*\+,-\./:;<=>?@\[\\\]^_`{|}~\']", r"\p{Han}", "(?s).+", "a{1,2}", r"[\w-]+", "(?P<x>b)"]
PATTERNS += [r"[^\s\d]", r"[\d-a]", "(?m)^.", r"(?i)\W", "[+--]", r"\x41|\x{e9}", "(", "a*?"]
NUMBERS = ["0", "-1", "+7", " 12 ", "2147483647", "007"] * 3 + ["1.5", "-.5", "5.", "1e3", "inf", "-Infinity", "nan", "0x1A"]
NUMBERS += ["4294967296", "1e400", "1e-400", "", "1 2", "-0"]


def sentences(d: Draw, shape: list[int], damaged: bool = False) -> np.ndarray:
    pieces = [piece.encode() for piece in PIECES] + DAMAGE * damaged
    return d.strings(shape, lambda: b"".join(d.of(*pieces) for _ in range(d.of(0, 1, 3, 6, 6, 12, 70))))


@ops("StringLower StringUpper StringStrip StringLength EncodeBase64")
def each(d: Draw, op: str) -> Arguments:
    options = {"StringStrip": [], "StringLength": [d.of("BYTE", "UTF8_CHAR")], "EncodeBase64": [d.flag()]}
    return inputs(op, sentences(d, d.shape(0, 2)), *options.get(op, [d.of("", "utf-8")]))


@ops("DecodeBase64")
def from_base64(d: Draw, op: str) -> Arguments:
    def make() -> bytes:
        encoded = base64.urlsafe_b64encode(d.rng.bytes(d.size()) + b"x")
        return d.of(encoded, encoded.rstrip(b"=")) + (d.of(b"+", b"A") if d.seldom() else b"")

    return inputs(op, d.strings(d.shape(0, 1), make))


@ops("Substr")
def substring(d: Draw, op: str) -> Arguments:
    shape, unit = d.shape(0, 2), d.of("BYTE", "UTF8_CHAR")
    places = d.of([], shape, shape[-1:])
    starts, lengths = d.rng.integers(-2, 3, places), d.rng.integers(-1 if unit == "BYTE" else 0, 5, places)
    words = np.asarray(sentences(d, shape) + "éa".encode(), object)
    return inputs(op, words, d.ints(starts), d.ints(lengths), unit)


@ops("RegexFullMatch StaticRegexFullMatch RegexReplace StaticRegexReplace")
def regex(d: Draw, op: str) -> Arguments:
    rest = [d.of(*PATTERNS)] + ([d.of("", "_", r"<\0>", r"\1\\", "$1")] if "Replace" in op else [])
    arguments = inputs(op, sentences(d, [9]), *(rest if "Static" in op else map(text, rest)))
    return arguments | ({"replace_global": d.flag()} if "Replace" in op else {})


@ops("StringSplit StringSplitV2")
def split(d: Draw, op: str) -> Arguments:
    last = d.flag() if op == "StringSplit" else d.between(-1, 2)
    return inputs(op, sentences(d, d.shape(1, 1)), text(d.of("", "", " ", ",", "ab", "é")), last)


@ops("StringNGrams")
def ngrams(d: Draw, op: str) -> Arguments:
    count = d.size() + d.size()
    widths = [d.of(1, 2, 3, 5) for _ in range(d.of(1, 2))]
    padding = "<", d.of(">", ""), d.of(-1, 0, 1, 2)
    return inputs(op, sentences(d, [count]), d.ints(d.splits(count)), "|", widths, *padding, d.flag())


@ops("ReduceJoin UnsortedSegmentJoin")
def join(d: Draw, op: str) -> Arguments:
    shape = d.shape(1, 3)
    if op == "ReduceJoin":
        return inputs(op, sentences(d, shape), np.int32([d.axis(shape) for _ in range(d.of(0, 1, 2))]), d.flag(), "|")
    return inputs(op, sentences(d, shape), d.indices(shape[: d.of(1, 2)], 3), d.ints(d.of(3, 4)), "|")


@ops("AsString")
def to_text(d: Draw, op: str) -> Arguments:
    attrs = {"width": d.of(-1, -1, 9), "fill": d.of("", "", "0", " ", "+", "-")}
    if d.dtype.is_floating or d.dtype.is_complex:
        attrs |= {"precision": d.of(-1, 0, 3), **d.of({}, {"scientific": True}, {"shortest": True})}
    return inputs(op, d.tensor([6], True)) | attrs


@ops("StringToNumber")
def to_number(d: Draw, op: str) -> Arguments:
    return inputs(op, d.strings([2], lambda: d.of(*NUMBERS)), d.of(tf.float32, tf.float64, tf.int32, tf.int64, tf.uint32))


@ops("StringToHashBucket StringToHashBucketFast StringToHashBucketStrong")
def buckets(d: Draw, op: str) -> Arguments:
    key = [[d.between(0, 1 << 40), d.between(0, 99)]] if op.endswith("Strong") else []
    return inputs(op, d.strings([9], lambda: d.rng.bytes(d.of(d.between(1, 140), 8 << d.between(0, 5)))), d.of(1, 10, (1 << 62) + 1), *key)


@ops("Fingerprint")
def fingerprint(d: Draw, op: str) -> Arguments:
    return inputs(op, d.tensor(d.shape(1, 3)), text("farmhash64"))


@ops("UnicodeDecode UnicodeDecodeWithOffsets UnicodeTranscode")
def decode(d: Draw, op: str) -> Arguments:
    encoding = d.of("UTF-8", "UTF-8", "UTF-8", "UTF-16-BE", "UTF-32-BE", "ISO-8859-1", "shift_jis")
    words = sentences(d, [4], damaged=encoding == "UTF-8" and d.flag())
    if encoding != "UTF-8":
        words = np.array([word.decode().replace("\\", "").encode(encoding, "ignore") for word in words], object)
    attrs = {"errors": d.of("replace", "ignore", "strict"), "replace_control_characters": d.flag()}
    target = {"output_encoding": d.of("UTF-8", "UTF-16-BE", "UTF-32-BE")} if op == "UnicodeTranscode" else {}
    return inputs(op, words, encoding) | attrs | target | {"replacement_char": d.of(65533, 63)}


@ops("UnicodeEncode UnicodeScript")
def points(d: Draw, op: str) -> Arguments:
    values = np.int32([d.of(d.between(2, 0x600), d.between(0x3041, 0x3090), 0x1F600, 0x8A9E) for _ in range(9)])
    values[0] = d.of(65, 65, -1, 0xD800, 0xFFFE, 0x110000)
    if op == "UnicodeScript":
        return inputs(op, values)
    return inputs(op, values, d.ints(d.splits(9)), d.of("UTF-8", "UTF-16-BE", "UTF-32-BE"), d.of("replace", "ignore", "strict"))


@ops("SparseCross SparseCrossV2 SparseCrossHashed RaggedCross")
def cross(d: Draw, op: str) -> Arguments:
    rows, hashed = d.of(1, 2, 3), d.flag()
    sparse = [d.sparse([rows, 3], d.of(tf.string, tf.int64)) for _ in range(d.of(1, 2))]
    dense = [d.tensor([rows, d.of(1, 2)], True, d.of(tf.string, tf.int64)) for _ in range(d.of(0, 1, 2))]
    columns = [*map(list, zip(*sparse)), dense]
    hashing, output = [hashed, d.of(0, 1000), d.between(1, 1 << 40)], tf.int64 if hashed else tf.string
    if op == "SparseCross":
        is_text = all(column.dtype == object for column in columns[1] + dense)
        return inputs(op, *columns, *hashing, output, tf.string if is_text else tf.int64)
    if op == "SparseCrossV2":
        return inputs(op, *columns, text(d.of("", "_")))
    if op == "SparseCrossHashed":
        columns[-1] = [column for column in dense if column.dtype == object or not hashed]  # TensorFlow crashes on others.
        return inputs(op, *columns, np.int64(1000), np.bool_(hashed), np.int64([d.between(0, 999), 7]))
    order = "".join(d.rng.permutation(list("R" + "S" * len(sparse) + "D" * len(dense))))
    ragged = [d.tensor([5], dtype=d.of(tf.string, tf.int64))], [d.ints(d.splits(5, rows))]
    return inputs(op, *ragged, *columns, order, *hashing, output, tf.as_dtype(d.index))
