"""Whether a model can be exported, told from its config and tokenizer before it is trained."""

from collections.abc import Callable

from jaxlm.errors import UserError
from jaxlm.hub.families import FAMILIES
from jaxlm.hub.gguf.architectures import choose_architecture
from jaxlm.hub.gguf.vocabulary import gguf_vocabulary
from jaxlm.hub.settings import modules_with_bias, to_settings
from jaxlm.model import ModelConfig, parameter_shapes
from jaxlm.tokenizers import Tokenizer


def export_obstacles(config: ModelConfig, tokenizer: Tokenizer) -> dict[str, str]:
    """Why `transformers` or `llama.cpp` could not run the model, for each that could not."""

    def for_transformers() -> None:
        to_settings(config)
        tokenizer.to_hugging_face()

    def for_llama_cpp() -> None:
        has_biases = config.bias != "none" and not config.user_code
        choose_architecture(
            config, modules_with_bias(parameter_shapes(config)) if has_biases else frozenset()
        )
        gguf_vocabulary(tokenizer)

    found = {"transformers": _refusal(for_transformers), "llama.cpp": _refusal(for_llama_cpp)}
    return {runtime: reason for runtime, reason in found.items() if reason}


def head_must_stay_tied(config: ModelConfig) -> bool:
    """Whether the model is of a family for which vLLM and llama.cpp ignore a separate output layer."""
    try:
        return config.tied_head and FAMILIES[to_settings(config)["model_type"]].always_tied
    except UserError:  # it exports to neither, tied or not
        return False


def _refusal(check: Callable[[], None]) -> str | None:
    try:
        check()
    except UserError as error:
        return str(error)
    return None
