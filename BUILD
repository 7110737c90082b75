# Run `make install` and put .venv/bin on PATH; then `bazel run //:bayesian-layers` or `bazel test //...`.
load("@rules_python//python:defs.bzl", "py_binary", "py_library", "py_test")

# Through its two links, bayesian_layers/ holds models/ and experiments/ too.
py_library(
    name = "library",
    srcs = glob(["bayesian_layers/**/*.py"]),
    data = glob(["bayesian_layers/**/*.html", "bayesian_layers/**/*.toml"]),
    imports = ["."],
    visibility = ["//visibility:public"],
)

py_binary(
    name = "bayesian-layers",
    srcs = ["bayesian_layers/__main__.py"],
    legacy_create_init = False,
    main = "bayesian_layers/__main__.py",
    deps = [":library"],
)

# One target for each folder of tests. Those of packaging need the whole checkout, so `make test` runs them.
[
    py_test(
        name = "test_" + area,
        size = "large",
        timeout = "eternal",
        srcs = ["tests/run_pytest.py"],
        args = ["tests/" + area],
        data = ["pyproject.toml"] + glob(
            ["tests/**", "examples/*.py", "benchmarks/**", "docs/**", "*.md"],
            exclude = ["**/__pycache__/**"],
        ),
        legacy_create_init = False,
        local = True,  # The sandbox would keep pretrained models out of the Hugging Face cache.
        main = "tests/run_pytest.py",
        deps = [":library"],
    )
    for area in {path.split("/")[1]: None for path in glob(["tests/*/**/test_*.py"])}
    if area != "packaging"
]
