"""GGUF, the one-file format that llama.cpp and Ollama run."""

from jaxlm.hub.gguf.ollama import modelfile_of
from jaxlm.hub.gguf.quantize import QUANTIZED
from jaxlm.hub.gguf.write import DTYPES, export_gguf, require_writable

__all__ = ["DTYPES", "QUANTIZED", "export_gguf", "modelfile_of", "require_writable"]
