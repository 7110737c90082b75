"""Writes reference.json: what PyTorch and Transformers make of some texts, for the tests to compare with.

Run it in an environment of its own, with `torch` and `transformers`:

    python tests/models/bert/make_reference.py [--out FILE] [--stride N] [MODEL ...]
"""

import argparse
import json
from pathlib import Path

import torch
import transformers

MODELS = ["google/bert_uncased_L-2_H-128_A-2", "sentence-transformers/all-MiniLM-L6-v2"]
ENCODED = ["Où est le café de São Paulo? Straße, naïve Ångström!", "what's my balance", "東京 🙂 ok"]
TOKENIZED = [
    *ENCODED,
    "",
    " \t\n ",
    "cafe\u0301 CAF\u00c9 \u0130stanbul \u039f\u0394\u039f\u03a3 \ufb01nal \uff21\uff22 \u00bd",
    "zero\u200bwidth soft\u00adhyphen nul\x00byte no\u00a0break line\u2028end \ufffd",
    "한국어 ひらがなガギ Привет, мир हिन्दी العَرَبِيَّة Tiếng Việt",
    "$5.00+3^2=`x` a_b ##ing “quoted” — ¿qué? … €9",
    "unaffable antidisestablishmentarianism snow\u2603man",
    "a" * 100 + " " + "a" * 101,
    "tokenization " * 80,
]


def reference(name: str, stride: int) -> dict:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name).eval()

    def states(*texts: str) -> dict:
        batch = tokenizer(*texts, return_tensors="pt")
        with torch.no_grad():
            outputs = model(**batch)
        return {
            "ids": batch["input_ids"][0].tolist(),
            "hidden": outputs.last_hidden_state[0, :, ::stride].double().round(decimals=6).tolist(),
            "pooled": outputs.pooler_output[0, ::stride].double().round(decimals=6).tolist(),
        }

    return {
        "ids": tokenizer(TOKENIZED, truncation=True, max_length=128)["input_ids"],
        "states": [*map(states, ENCODED), states("is it raining?", "the sun is out")],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("reference.json"))
    parser.add_argument("--stride", type=int, default=13, help="keep every N-th hidden unit")
    flags = parser.parse_args()
    contents = {
        "made_with": {"torch": torch.__version__, "transformers": transformers.__version__},
        "stride": flags.stride,
        "texts": TOKENIZED,
        "models": {name: reference(name, flags.stride) for name in flags.models},
    }
    flags.out.write_text(json.dumps(contents, separators=(",", ":")) + "\n", encoding="utf-8")
