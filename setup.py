"""Packaging. The wheel installs one top-level name: `models/` and `experiments/` go inside it."""

from setuptools import find_packages, setup

NESTED = ("models", "experiments")
BERT = ["huggingface_hub>=0.25", "safetensors>=0.4"]
# KerasHub 0.32 does not import on Keras 3.16.0, and its byte-pair tokenizers fail on tokenizers 1.
HUB = ["keras-hub>=0.32", "keras!=3.16.0", "tokenizers<1", *BERT]
LITERT = ["ai-edge-litert>=2.4"]
ONNX = ["tf2onnx>=1.17", "onnx>=1.24", "onnxruntime>=1.32"]

setup(
    name="bayesian-layers",
    version="0.3.0",
    description="Keras layers and models that know what they do not know.",
    long_description=open("README.md", encoding="utf-8").read(),  # noqa: SIM115
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=[
        *find_packages(include=["bayesian_layers*"], exclude=[f"bayesian_layers.{name}*" for name in NESTED]),
        *(f"bayesian_layers.{package}" for package in find_packages(include=[f"{name}*" for name in NESTED])),
    ],
    package_dir={f"bayesian_layers.{name}": name for name in NESTED},
    package_data={"": ["*.html", "*.toml", "py.typed"]},
    install_requires=[
        # The floors of TensorFlow, Keras and NumPy leave Colab's own in place; `make test-floors` tests them.
        "tensorflow>=2.20",  # Also the newest with a TPU build.
        "keras>=3.13.2,<4",
        "tensorflow-probability[tf]>=0.25",
        "setuptools",  # TensorFlow Probability imports distutils, which left Python in 3.12.
        "tensorflow-serving-api>=2.20",
        "protobuf",
        "tensorflow-datasets>=4.9.10",
        "importlib_resources",  # TFDS needs it to build a data set, and does not ask for it.
        "numpy>=2.1.3",
        "scipy>=1.13",
        "scikit-learn>=1.6",
        "pandas>=2.2",
        "pyarrow>=17",
        "openpyxl>=3.1",
        "charset-normalizer>=3.3",
        "pillow>=10.1",
        "matplotlib>=3.9",
        "jinja2>=3.1",
        "tqdm>=4.66",
    ],
    extras_require={
        "bert": BERT,
        "hub": HUB,
        "litert": LITERT,
        "onnx": ONNX,
        "tensorboard": ["tensorboard"],
        "dev": [
            *BERT,
            *LITERT,
            *ONNX,
            "tensorboard",
            "pytest",
            "pytest-xdist",
            "hypothesis",
            "polars",
            "mapie>=1.2",  # An oracle for the tests of conformal prediction.
            "ruff",
            "mypy",
            "import-linter",
            "build",
            "mkdocs>=1.6,<2",
            "mkdocstrings[python]",
        ],
    },
    entry_points={"console_scripts": ["bayesian-layers = bayesian_layers.experiments.cli:main"]},
    # `build/` and the Bazel file `BUILD` are one name on macOS and Windows.
    options={"build": {"build_base": ".build"}},
)
