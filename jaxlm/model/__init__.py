"""Tokens to logits: masks, attention, the decoder, its loss and its cache."""

from jaxlm.kernels.attention import attention_weights, weighted_values
from jaxlm.kernels.masks import Mask, causal_mask, document_mask
from jaxlm.model.attention import Attention
from jaxlm.model.cache import KVCache, LayerCache
from jaxlm.model.config import ModelConfig, RopeScaling
from jaxlm.model.decoder import Block, Decoder, Params, forward, hidden_states, init_params, logits
from jaxlm.model.kernel_choice import choose_kernel
from jaxlm.model.language_model import LanguageModel
from jaxlm.model.loss import cross_entropy, token_losses

__all__ = [
    "Attention",
    "Block",
    "Decoder",
    "KVCache",
    "LanguageModel",
    "LayerCache",
    "Mask",
    "ModelConfig",
    "Params",
    "RopeScaling",
    "attention_weights",
    "causal_mask",
    "choose_kernel",
    "cross_entropy",
    "document_mask",
    "forward",
    "hidden_states",
    "init_params",
    "logits",
    "token_losses",
    "weighted_values",
]
