"""What an export does with text, against what Python's reader does."""

import numpy as np
import pandas as pd
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from bayesian_layers.data.columns.description import Description
from bayesian_layers.data.columns.frames import frame_inputs
from bayesian_layers.tabular.text_ops import days_since_1970, known_spelling

KNOWN = ["", "Oslo", "São Paulo", "Straße", "A", "a", "Việt", "Việt", "서울", "ΟΔΟΣ", "Inc.", "ﬁn_1", "İz"]
KNOWN = sorted(set(pd.Series(KNOWN).str.normalize("NFC")))
TYPED = [
    *KNOWN,
    *(" oslo\t", "OSLO.", "\uff2f\uff53\uff4c\uff4f", "Oslo\0", "Osl", "oslo..", "oslo .", "_oslo", ".", " "),
    *("SA\u0303O_PAULO", "são\xa0 paulo", "Sao Paulo", "STRASSE", "\uff21", "a ", "A.", "INC", "FIN 1"),
    *("VIÊ\u0323T", "vie\u0302\u0323t", "\u1109\u1165\u110b\u116e\u11af", "οδος", "i\u0307z", "iz"),
]
SPELL = tf.function(
    lambda text: known_spelling(text, KNOWN), [tf.TensorSpec([None], tf.string)], autograph=False
)


def agree(texts):
    description = Description(header=["c"], columns={"c": "category"}, categories={"c": KNOWN})
    own = frame_inputs(pd.DataFrame({"c": texts}), description, notes=[])["categories"][:, 0]
    served = [text.decode() for text in SPELL(texts).numpy()]
    own, served = ([text if text in KNOWN else None for text in each] for each in (own, served))
    assert served == own
    return dict(zip(texts, served, strict=True))


def test_a_category_is_found_however_it_is_typed():
    found = agree(TYPED)
    assert [found[text] for text in ("OSLO.", "STRASSE", "Osl", "A.")] == ["Oslo", "Straße", None, None]


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    st.lists(
        st.tuples(st.sampled_from(TYPED), st.text(" _.\u3000\u0323\u0302\u2028ẞς", max_size=2)), min_size=20
    )
)
def test_stray_characters_are_read_as_python_reads_them(pairs):
    agree([typed for text, stray in pairs for typed in (text + stray, stray + text.swapcase())])


def test_iso_dates_are_read_as_pandas_reads_them():
    days = pd.date_range("1896-01-01", "2104-12-31", freq="13D").strftime("%Y-%m-%d").tolist()
    times = ["2024-02-29T23:59:59.5", "2024-03-01 06:30", "2024-01-31T10:00:00Z", "2024-01-31T10:00-05:30"]
    texts = [*days, *times, "2024-01-31T10:00:00+0200", "2024/1/5", "2024-07", "2000-02-29"]
    expected = pd.to_datetime(texts, format="mixed", utc=True) - pd.Timestamp(0, tz="UTC")
    found = days_since_1970(tf.constant(texts), "sold")
    np.testing.assert_allclose(found, expected.total_seconds() / 86400, rtol=0, atol=1e-9)


def test_a_blank_date_is_missing_and_an_impossible_one_is_invalid():
    bad = ["2023-02-29", "1900-02-29", "2024-13-01", "2024-04-31", "2024-01-01T24:00", "01/02/2024", "19723"]
    found = days_since_1970(tf.constant(["", " NaT", "n/a", "45292", *bad, b"\xff"]), "sold")
    np.testing.assert_array_equal(found, [np.nan] * 3 + [19723] + [np.inf] * 8)
