"""Pages for a batch, a check and a prompt. Each holds the arrays, and draws them in the browser."""

import base64
import json
import zlib
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxlm.report.blocks import Widget
from jaxlm.report.page import write_page

if TYPE_CHECKING:
    from jaxlm.inspect import BatchView, Checkup, Trace


def write_batch_page(path: Path, title: str, view: "BatchView", checkup: "Checkup | None" = None) -> None:
    rows = [vars(row) | {"first_event": row.first_event()} for row in view.rows]
    values = {"view": view, "checkup": checkup, "packed": {"rows": _pack(rows)}}
    write_page(Path(path), title, [Widget("batch.html", values)])


def write_prompt_page(path: Path, title: str, trace: "Trace") -> None:
    about = asdict(replace(trace, attention=None, hidden=np.empty(0))) | {
        "hidden": trace.hidden.shape,
        "attention": None if trace.attention is None else trace.attention.shape,
        "state_names": trace.state_names,
    }
    arrays = {"trace": about, "hidden": trace.hidden, "attention": trace.attention}
    packed = {name: _pack(value) for name, value in arrays.items()}
    write_page(Path(path), title, [Widget("prompt.html", {"trace": trace, "packed": packed})])


def _pack(value: Any) -> str:
    """Compress a value for the page. Masks repeat, and half of all attention weights are zero."""
    data = value.astype("<f4").tobytes() if isinstance(value, np.ndarray) else json.dumps(value).encode()
    return base64.b64encode(zlib.compress(data, 1)).decode()
