"""Inspecting batches, training pipelines and a model's internals, always on the real arrays."""

from jaxlm.inspect.batch_view import BatchView, view_batch
from jaxlm.inspect.mistakes import Checkup, Finding, check
from jaxlm.inspect.pipeline import Pipeline
from jaxlm.inspect.prompt import Trace, trace_prompt

__all__ = ["BatchView", "Checkup", "Finding", "Pipeline", "Trace", "check", "trace_prompt", "view_batch"]
