"""Each operator against ONNX Runtime."""

import itertools
import random
from unittest import mock

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from onnx import TensorProto, helper

import opweld
from opweld.testing import assert_declines, assert_fuses
from opweld_text import regex

TEXTS = ["The cat, the Café.", "", "a  b_2 ßΣΑΣ İ", " 日本語 x\ny ", "aaa1 ab;abab;;"]


def make_strings(items):
    return np.array(items, object)


def make_model(op, inputs, attrs):
    names, domain = [f"x{index}" for index in range(len(inputs))], "com.microsoft" if op == "Tokenizer" else ""
    types = [helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for x in inputs]
    node = helper.make_node(op, names, ["y"], domain=domain, **attrs)
    graph = helper.make_graph(
        [node],
        "g",
        [*map(helper.make_value_info, names, types, strict=False)],
        [helper.make_empty_tensor_value_info("y")],
    )
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString(), dict(
        zip(names, inputs, strict=True)
    )


def run_operator(op, *inputs, **attrs):
    source, feeds = make_model(op, inputs, attrs)
    session = opweld.InferenceSession(source, opweld.SessionOptions(pass_set="none"))
    assert [step.plugin for step in session.explain().steps] == ["text"]
    return session.run(None, feeds)[0]


def assert_matches_onnxruntime(op, *inputs, **attrs):
    source, feeds = make_model(op, inputs, attrs)
    (expected,) = onnxruntime.InferenceSession(source).run(None, feeds)
    np.testing.assert_array_equal(run_operator(op, *inputs, **attrs), expected, strict=True)


RUN_PATTERNS = ["[a-zA-Z0-9_]+", r"\w+", r"\w{2,}", "[^ ,]+", r"[\d.a-c]+", r"\S+", r"[^\W\d]{3,}"]
GENERAL_PATTERNS = [
    ".",
    r"\b\w\w+\b",
    r"\pL+",
    "a|ab|aba",
    "[[:alpha:]]+",
    r"(a)(b)?",
    "[a-zé]+",
    "a*",
    "^.",
    "(?i)caf.",
]


@pytest.mark.parametrize(
    "pattern_attrs",
    [
        *({"tokenexp": pattern} for pattern in RUN_PATTERNS + GENERAL_PATTERNS),
        *({"separators": parts} for parts in ([""], [" "], [";", r"\s+", "é"], ["ab|a"])),
    ],
    ids=str,
)
def test_tokenizers(pattern_attrs):
    for mark, min_length in (0, 1), (1, 1), (0, 3):
        if min_length == 1 or pattern_attrs not in ({"tokenexp": "."}, {"separators": [""]}):
            for x in make_strings(TEXTS), make_strings([TEXTS[:2], TEXTS[2:4]]), make_strings(["", ""]):
                assert_matches_onnxruntime(
                    "Tokenizer", x, mark=mark, mincharnum=min_length, pad_value="#", **pattern_attrs
                )


@pytest.mark.parametrize("seed", range(60))
def test_character_run_fast_path(seed):
    rng = random.Random(seed)
    classes = [r"\w", r"\S", r"\W", r"\d", "[ab-]", "[^a ]", "a", ".", r"\.", " ", "-"]
    parts = ["", r"\b"], ["", *classes], classes, ["+", "*", "{2,}"], ["", r"\b"]
    pattern_attrs = {"tokenexp": "".join(map(rng.choice, parts))}
    if seed % 5 == 0:
        pattern_attrs = {"separators": [part + rng.choice(["", "+"]) for part in rng.sample(classes[3:], 2)]}
    x = make_strings(["".join(rng.choices("aab1_-. \né日", k=30)) for _ in range(20)])
    assert_matches_onnxruntime("Tokenizer", x, mark=0, mincharnum=rng.choice([1, 1, 3]), pad_value="#", **pattern_attrs)


ATOMS = r"""a b A é 日 . \w \W \d \s \. \n \x61 \x{65e5} \141 \pL \p{Han} \PL [ab] [^a] []a] [^]a] [[:upper:]1] [a\]-]
    { } a{,2} a{01} - _""".split()


def make_random_pattern(rng, depth=2):
    def make_item():
        if rng.random() < 0.15:
            return rng.choice(["^", "$", r"\b", r"\A", r"\z", r"\b\w\B", "(?i)", "(?m)", "(?s)", "(?-i)"])
        item = rng.choice(ATOMS)
        if depth and rng.random() < 0.3:
            item = rng.choice(["(", "(?:", "(?i:", "(?ms-i:"]) + make_random_pattern(rng, depth - 1) + ")"
        return item + rng.choice(["", "", "", "*", "+", "?", "+?", "{2}", "{0}", "{2,}", "{0,2}", "{1,3}?"])

    return "|".join("".join(make_item() for _ in range(rng.randint(1, 3))) for _ in range(rng.randint(1, 3)))


@pytest.mark.parametrize("seed", range(40))
def test_random_patterns(seed):
    rng = random.Random(seed)
    x = make_strings(["".join(rng.choices("aaabAB1_-.]{ \néÉ日😀", k=length)) for length in [0, *[1, 2, 3, 40] * 8]])
    pattern, attrs = make_random_pattern(rng), {"mark": 0, "mincharnum": rng.choice([1, 2]), "pad_value": "#"}
    assert_matches_onnxruntime("Tokenizer", x, tokenexp=pattern, **attrs)
    assert_matches_onnxruntime("Tokenizer", x, separators=[pattern, "a.|1"], **attrs)
    assert_matches_onnxruntime("RegexFullMatch", x, pattern=pattern)


@pytest.mark.parametrize(
    ("pattern", "text", "uses_dfa"),
    [
        ("[a-z]+|[0-9]", "alpha 12, beta", True),
        (r"\Qa.\E+", "a.. ab a.", False),
        ("a+b|c", "a" * 300 + "c", False),
        ("[ab]*a[ab]{13}", "".join(random.Random(0).choices("ab", k=9000)), False),
    ],
    ids=["general", "quoted", "quadratic", "many states"],
)
def test_re2_runs_only_where_the_dfa_cannot(monkeypatch, pattern, text, uses_dfa):
    monkeypatch.setattr(regex, "_find_matches", fallback := mock.Mock(wraps=regex._find_matches))
    assert_matches_onnxruntime("Tokenizer", make_strings([text]), mark=0, mincharnum=1, pad_value="", tokenexp=pattern)
    assert fallback.called != uses_dfa


def test_no_catastrophic_backtracking():
    assert run_operator("RegexFullMatch", make_strings(["a" * 5000 + "!"]), pattern="(a+)+").tolist() == [False]
    assert run_operator(
        "Tokenizer", make_strings(["a" * 5000]), mark=0, mincharnum=1, pad_value="", tokenexp="(a+)+b"
    ).shape == (
        1,
        0,
    )


@pytest.mark.parametrize("pattern", [r"\w+", r"\pL+", "[[:digit:]]*", ".", "a|ab", r"ab$", r"\d"])
def test_full_matches(pattern):
    assert_matches_onnxruntime("RegexFullMatch", make_strings([["ab", "é", "12"], ["", "ab\n", "٣"]]), pattern=pattern)


@pytest.mark.parametrize(("action", "sensitive"), list(itertools.product(["LOWER", "UPPER", "NONE"], [0, 1])))
def test_normalizers(action, sensitive):
    attrs = {"case_change_action": action, "is_case_sensitive": sensitive, "locale": "C.UTF-8"}
    for x in (
        make_strings([*TEXTS, "the", "THE", "ÉTÉ"]),
        make_strings([["the", "Été"]]),
        make_strings(["the"]),
        make_strings([["the"]]),
    ):
        assert_matches_onnxruntime("StringNormalizer", x, **attrs)
        assert_matches_onnxruntime("StringNormalizer", x, stopwords=["the", "Été"], **attrs)


@pytest.mark.parametrize("seed", range(24))
def test_n_grams(seed):
    rng = random.Random(seed)
    words, kind = [(list(range(4)), "pool_int64s"), (["a", "é", "", "b c"], "pool_strings")][seed % 2]
    ngrams = [
        rng.sample(list(itertools.product(words, repeat=n)), rng.randint(n > 1, 4**n * 3 // 4)) for n in (1, 2, 3)
    ]
    count, min_length = sum(map(len, ngrams)), rng.randint(1, 3)
    attrs = {
        kind: [word for part in ngrams for ngram in part for word in ngram],
        "ngram_counts": [0, len(ngrams[0]), len(ngrams[0]) + 2 * len(ngrams[1])],
        "ngram_indexes": rng.sample(range(count), count),
        "weights": [rng.random() for _ in range(count)] if seed % 4 else None,
        "mode": ["TF", "IDF", "TFIDF"][seed % 3],
        "min_gram_length": min_length,
        "max_gram_length": rng.randint(min_length, 3),
        "max_skip_count": rng.choice([0, 1, 20]),
    }
    x = np.array(rng.choices(words, k=27), object if seed % 2 else np.int32)
    for part in x, x.reshape(3, 9), x.reshape(27, 1), x.reshape(3, 9)[:, :0]:
        assert_matches_onnxruntime("TfIdfVectorizer", part, **attrs)


BAG = """(string[n] x) => (float[n, 4] y) {{
    lower = StringNormalizer<case_change_action="LOWER", locale="C.UTF-8">(x)
    tokens = com.microsoft.Tokenizer<mark={mark}, mincharnum=1, pad_value="{pad}", tokenexp="{pattern}">({texts})
    flat = Flatten<axis=1>(tokens)
    y = TfIdfVectorizer<mode="TF", min_gram_length=1, max_gram_length=2, max_skip_count=1, ngram_counts=[0, 3],
        ngram_indexes=[3, 0, 1, 2], pool_strings=["the", "cat", "ab", "the", "the"]>(flat)
}}"""


def make_bag_model(**changes):
    text = BAG.format_map({"mark": 0, "pad": "#", "pattern": "[a-z]+", "texts": "lower"} | changes)
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20, "com.microsoft": 1]> g {text}')


def run_onnxruntime(source, feeds):
    return onnxruntime.InferenceSession(source).run(None, feeds)


def test_bag_of_words_fusion():
    options = {"values": {"x": lambda _, shape: np.resize(make_strings(TEXTS), shape)}, "oracle": run_onnxruntime}
    for changes in {}, {"texts": "x"}, {"pattern": "ab|[a-z]+"}:
        assert_fuses(make_bag_model(**changes), ["BagOfWords"], ["word_counter"], near_misses=False, **options)
    assert_declines(make_bag_model(mark=1), "mark must be 0", **options)
    assert_declines(make_bag_model(pad="cat"), "pad_value must not be in pool_strings", **options)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, np.int64, np.int8, np.uint64, bool])
def test_cast_to_and_from_strings(dtype):
    x = np.array([[20, 1, 0], [100, 7, 3]])
    if np.dtype(dtype).kind == "f":
        x = np.array([20, -0.0, 0.5, 0.1, 1e-5, 1 / 3, 123456789, 1e20, np.nan, np.inf, -np.inf])
    with np.errstate(over="ignore"):
        assert_matches_onnxruntime("Cast", x.astype(dtype), to=TensorProto.STRING)
    texts = ["1", " 20", "0", "3.75", "+5", "1e2"] + ["NaN", "-INF", "inf"] * (np.dtype(dtype).kind == "f")
    assert_matches_onnxruntime("Cast", make_strings(texts), to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def test_data_movement_of_strings():
    x = make_strings([*"abcdef"]).reshape(2, 1, 3)
    assert_matches_onnxruntime("Concat", x, x[..., :1], axis=-1)
    for axis in 0, -1, 3:
        assert_matches_onnxruntime("Flatten", x, axis=axis)
    assert_matches_onnxruntime("Gather", x, np.int64([[-1, 0]]), axis=2)
    assert_matches_onnxruntime("Gather", x.ravel(), np.array(4))
    assert_matches_onnxruntime("Reshape", x, np.int64([0, -1]))
    assert_matches_onnxruntime("Squeeze", x)
    assert_matches_onnxruntime("Squeeze", x, np.int64([1]))
    assert_matches_onnxruntime("Unsqueeze", x, np.int64([-1, 0]))


TOKENIZER = {"mark": 0, "mincharnum": 1, "pad_value": "#"}
VECTORIZER = {"mode": "TF", "min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0, "pool_strings": ["a", "b"]}


@pytest.mark.parametrize(
    ("op", "attrs", "error", "message"),
    [
        ("Tokenizer", TOKENIZER, opweld.ModelError, "separators or tokenexp"),
        ("Tokenizer", TOKENIZER | {"tokenexp": r"(a)\1"}, opweld.ModelError, "RE2 syntax"),
        ("Tokenizer", TOKENIZER | {"tokenexp": "a", "separators": [" "]}, opweld.ModelError, "separators or tokenexp"),
        ("Tokenizer", TOKENIZER | {"tokenexp": ".", "mincharnum": 2}, opweld.ModelError, "mincharnum must be 1"),
        ("Tokenizer", TOKENIZER | {"tokenexp": "a", "lowercase": 1}, opweld.ModelError, "lowercase"),
        (
            "TfIdfVectorizer",
            VECTORIZER | {"ngram_counts": [0], "ngram_indexes": [0, 1], "pool_int64s": [1]},
            opweld.ModelError,
            "got pool_int64s",
        ),
        ("RegexFullMatch", {"pattern": "(?=a)"}, opweld.ModelError, "RE2 syntax"),
        ("TfIdfVectorizer", VECTORIZER | {"ngram_counts": [0], "ngram_indexes": [0]}, opweld.ModelError, "pool"),
        ("TfIdfVectorizer", VECTORIZER | {"ngram_counts": [0], "ngram_indexes": [0, -1]}, opweld.ModelError, "range"),
        ("Cast", {"to": TensorProto.FLOAT}, opweld.RunError, "'seven'"),
        ("Cast", {"to": TensorProto.INT64}, opweld.RunError, "'seven'"),
    ],
)
def test_invalid_attributes_and_inputs_raise(op, attrs, error, message):
    with pytest.raises(error, match=message):
        run_operator(op, make_strings(["seven"]), **attrs)
