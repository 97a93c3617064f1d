"""A `LanguageModel` to one GGUF file, which llama.cpp runs."""

from jaxlm.hub.gguf.write import DTYPES, export_gguf, require_new

__all__ = ["DTYPES", "export_gguf", "require_new"]
