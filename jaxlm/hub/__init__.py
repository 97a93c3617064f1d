"""Hugging Face checkpoints, PEFT adapters and GGUF files, in and out, without torch."""

from jaxlm.hub.exportable import export_obstacles, head_must_stay_tied
from jaxlm.hub.load import load_pretrained, read_model_config
from jaxlm.hub.save import export

__all__ = ["export", "export_obstacles", "head_must_stay_tied", "load_pretrained", "read_model_config"]
