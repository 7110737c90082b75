"""Says on what a figure was measured, for the file that holds it."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path


def describe_machine() -> str:
    """Such as "1 thread of AMD EPYC 7B13; TensorFlow 2.22.1, Keras 3.16.0". It does not import either."""
    threads = int(os.environ.get("TF_NUM_INTRAOP_THREADS", 0)) or os.cpu_count()
    versions = ", ".join(f"{name} {_version(name)}" for name in ("TensorFlow", "Keras"))
    return f"{threads} thread{'s' * (threads != 1)} of {_processor()}; {versions}"


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    text = listing.read_text(encoding="utf-8") if listing.exists() else ""
    if not (name := re.search(r"^model name\s*: (.+)$", text, re.MULTILINE)):
        return platform.processor() or platform.machine()
    # A virtual machine's name for its processor may not tell the generation.
    extension = " with AVX-512" if "avx512f" in text else " with AVX2" if "avx2" in text else ""
    return re.sub(r"\((R|TM)\)| Processor| CPU", "", name[1]) + extension


def _version(library: str) -> str:
    """Of whichever package holds it, such as `tensorflow-cpu`."""
    return metadata.version(metadata.packages_distributions()[library.lower()][0])
