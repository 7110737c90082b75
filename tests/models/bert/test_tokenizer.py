import dataclasses
import json

import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from bayesian_layers.models.bert.checkpoint import read_config
from bayesian_layers.models.bert.tokenizer import BertTokenizer


def unpadded(ids):
    return [[number for number in row if number] for row in ids.numpy().tolist()]


@pytest.mark.parametrize("model", [0, 1], ids=["vocab.txt", "tokenizer.json"])
def test_ids_match_transformers_eagerly_and_in_a_graph(model, reference, download):
    name, expected = list(reference["models"].items())[model]
    tokenizer = read_config(download(name)).tokenizer
    assert unpadded(tokenizer(reference["texts"])) == expected["ids"]
    assert unpadded(tokenizer.for_export()(reference["texts"])) == expected["ids"]


PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "ab", "abc", "b", "##a", "##bc", "##bca", "##b"]
IN_GRAPH = BertTokenizer(vocabulary="\n".join(PIECES), max_length=9).for_export()


def longest_prefixes(word, mark=""):
    for end in range(len(word), 0, -1):
        if mark + word[:end] in PIECES:
            rest = longest_prefixes(word[end:], "##") if word[end:] else []
            return None if rest is None else [PIECES.index(mark + word[:end]), *rest]
    return None


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.text("abc ", max_size=20), max_size=4))
def test_pieces_are_the_greedy_longest_matches(texts):
    rows = [[piece for word in text.split() for piece in longest_prefixes(word) or [1]] for text in texts]
    assert unpadded(IN_GRAPH(tf.constant(texts, tf.string))) == [[2, *row[:7], 3] for row in rows]


def test_a_batch_is_as_wide_as_its_longest_row(toy):
    tokenizer = toy.tokenizer
    assert tokenizer(["good", "very bad films"]).numpy().tolist() == [[2, 4, 3, 0, 0, 0], [2, 8, 5, 6, 9, 3]]
    assert [tokenizer(["good"], multiple=m).shape[1] for m in (1, 8, 99)] == [3, 8, 12]


def test_a_cased_tokenizer_keeps_case_and_accents(toy):
    cased = dataclasses.replace(toy.tokenizer, lowercase=False, strip_accents=False)
    assert unpadded(toy.tokenizer(["Café GOOD cafe"])) == [[2, 7, 4, 7, 3]]
    assert unpadded(cased(["café GOOD cafe"])) == [[2, 1, 1, 7, 3]]


def test_special_names_and_broken_bytes_are_only_text(toy):
    assert unpadded(toy.tokenizer([b"[SEP]", b"go\xffod"])) == [[2, 1, 1, 1, 3], [2, 4, 3]]


def test_bad_arguments_are_explained(toy):
    with pytest.raises(ValueError, match="list of texts"):
        toy.tokenizer("good")
    with pytest.raises(ValueError, match=r"lacks \[CLS\], \[SEP\]"):
        BertTokenizer(vocabulary="[PAD]\n[UNK]")
    with pytest.raises(ValueError, match="at least 3"):
        dataclasses.replace(toy.tokenizer, max_length=2)


CASED = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "cafe", "Café"]
WORDPIECE = {"continuing_subword_prefix": "##", "vocab": {token: n for n, token in enumerate(CASED)}}


def described(**normalizer):
    return {"model": WORDPIECE, "normalizer": {"type": "BertNormalizer", "strip_accents": None, **normalizer}}


def tokenizer_in(folder, files):
    (folder / "model.safetensors").touch()
    (folder / "vocab.txt").write_text("\n".join(CASED), encoding="utf-8")
    for name, content in ({"config": {}} | files).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return read_config(folder).tokenizer


@pytest.mark.parametrize(
    ("files", "token"),
    [
        ({}, "Café"),
        ({"tokenizer_config": {"do_lower_case": True}, "added_tokens": {"[SEP]": 3}}, "cafe"),
        ({"tokenizer": described(lowercase=False)}, "Café"),
        ({"tokenizer": described(lowercase=True)}, "cafe"),
        ({"tokenizer": described(lowercase=True, strip_accents=False)}, "[UNK]"),
        ({"tokenizer": described(lowercase=True), "tokenizer_config": {"do_lower_case": False}}, "Café"),
    ],
)
def test_case_and_accents_follow_whichever_file_tells(files, token, tmp_path):
    assert unpadded(tokenizer_in(tmp_path, files)(["Café"])) == [[2, CASED.index(token), 3]]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tokenizer_config": {"tokenizer_class": "BertJapaneseTokenizer"}}, "got BertJapaneseTokenizer"),
        ({"config": {"tokenizer_class": "BertJapaneseTokenizer"}}, "got BertJapaneseTokenizer"),
        ({"added_tokens": {"covid": 6}}, "added words.*'covid'"),
        ({"tokenizer_config": {"added_tokens_decoder": {"6": {"content": "[E1]"}}}}, "added words.*E1"),
        ({"tokenizer_config": {"do_basic_tokenize": False}}, "do_basic_tokenize"),
        ({"tokenizer_config": {"never_split": ["e-mail"]}}, "never_split"),
        ({"tokenizer_config": {"unk_token": {"content": "<unk>"}}}, "got '<unk>'"),
        ({"tokenizer": described(type="NFKC")}, "normalizer's type.*got NFKC"),
        ({"tokenizer": described() | {"pre_tokenizer": None}}, "pre_tokenizer's type"),
    ],
)
def test_another_tokenizer_is_refused(files, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        tokenizer_in(tmp_path, files)
