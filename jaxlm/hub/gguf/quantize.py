"""Quantise a GGUF file to 4 to 6 bits with llama.cpp's own programs, guided by an importance matrix."""

import re
import shutil
import subprocess
from collections.abc import Callable, Iterable
from itertools import zip_longest
from pathlib import Path

from jaxlm.errors import UserError
from jaxlm.progress import progress_bar

QUANTIZED = ("q6_k", "q5_k_m", "q5_k_s", "q5_0", "q4_k_m", "q4_k_s", "q4_0", "iq4_nl", "iq4_xs")
ENGLISH = Path(__file__).with_name("english.txt")
"""Model-written calibration text in varied styles. Nothing is ever scored on it."""
CHUNK_TOKENS = 512
_PROGRAMS = ("llama-imatrix", "llama-quantize")


def require_llama_cpp(dtype: str) -> None:
    if missing := [program for program in _PROGRAMS if not shutil.which(program)]:
        raise UserError(
            f"{dtype} needs llama.cpp's {missing[0]} on the PATH. "
            "Run `conda install -c conda-forge llama.cpp`, or choose q8_0."
        )


def with_english(texts: Iterable[str]) -> str:
    """Calibration text: `texts`, with passages of English between them."""
    passages = ENGLISH.read_text(encoding="utf-8").split("\n\n")
    return "\n\n".join(text for pair in zip_longest(texts, passages) for text in pair if text)


def importance_matrix(model: Path, text: str, out: Path, context: int = CHUNK_TOKENS) -> None:
    """Record how strongly `text` drives each input channel of each matrix. It needs two chunks or more."""
    # A quantised file keeps these two files' names as given, so no folder of the user's may be in them.
    calibration = out.with_suffix(".txt")
    calibration.write_text(text, encoding="utf-8", newline="")
    chunk = str(min(context, CHUNK_TOKENS))
    files = ["-m", str(model.absolute()), "-f", calibration.name, "-o", out.name]
    options = ["-c", chunk, "-b", chunk, "--no-escape", "--parse-special"]
    with progress_bar("Measuring the importance matrix (chunks)") as advance:
        _run(["llama-imatrix", *files, *options], out.parent, r"\[\d+\][\d.]+,", advance)


def quantize(model: Path, out: Path, dtype: str, matrix: Path | None, tensors: int | None = None) -> None:
    """Write `model` in one of llama.cpp's types, rounding the channels that `matrix` favours most finely."""
    options = ["--imatrix", matrix.name] if matrix else []
    command = ["llama-quantize", *options, str(model.absolute()), str(out.absolute()), dtype]
    with progress_bar("Quantising", tensors) as advance:
        _run(command, (matrix or out).parent, r"\[ *\d+/ *\d+\]", advance)


def _run(command: list[str], folder: Path, step: str, advance: Callable[[int], None]) -> None:
    """Run a program in `folder`, and advance a bar whenever its log matches `step`."""
    log, done = "", 0
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    program = Path(shutil.which(command[0]) or command[0]).absolute()
    with subprocess.Popen([program, *command[1:]], cwd=folder, bufsize=0, **pipes) as process:  # type: ignore[call-overload]
        for data in iter(lambda: process.stdout.read(1 << 16), b""):
            log += data.decode(errors="replace")
            steps = len(re.findall(step, log))
            advance(steps - done)
            done = steps
    if process.returncode:
        lines = [line.strip() for line in log.splitlines() if re.search(r"error|fail|need|ASSERT", line)]
        cause = lines[0] if lines else f"exit status {process.returncode}"
        free = shutil.disk_usage(folder).free / 1e9
        raise UserError(f"{command[0]} failed ({cause}), with {free:.1f} GB of disk space free. Try q8_0.")
