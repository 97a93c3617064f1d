"""Tokens to logits: masks, attention, the decoder, its loss and its cache."""

from jaxlm.kernels.attention import weighted_values
from jaxlm.kernels.experts import routed_experts
from jaxlm.kernels.masks import Mask, causal_mask, document_mask
from jaxlm.model.attention import Attention, attention_weights
from jaxlm.model.block import Block
from jaxlm.model.cache import KVCache, can_rewind
from jaxlm.model.config import ModelConfig
from jaxlm.model.decoder import Decoder, Params, forward, hidden_states, init_params, logits
from jaxlm.model.experts import Experts, balancing_loss
from jaxlm.model.flops import flops_per_token
from jaxlm.model.kernel_choice import choose_kernel, for_batch
from jaxlm.model.language_model import LanguageModel
from jaxlm.model.layers import MLP, Norm, Positions, Rotary, apply_rope
from jaxlm.model.linear import dense
from jaxlm.model.loss import cross_entropy, loss_and_metrics, token_losses
from jaxlm.model.part_configs import RopeScaling
from jaxlm.model.parts import Part, check_parts, make_part
from jaxlm.model.shapes import inherit_params, new_parameters, parameter_shapes
from jaxlm.model.slots import LayerCache, Slots
from jaxlm.model.work import for_work

__all__ = [
    "MLP",
    "Attention",
    "Block",
    "Decoder",
    "Experts",
    "KVCache",
    "LanguageModel",
    "LayerCache",
    "Mask",
    "ModelConfig",
    "Norm",
    "Params",
    "Part",
    "Positions",
    "RopeScaling",
    "Rotary",
    "Slots",
    "apply_rope",
    "attention_weights",
    "balancing_loss",
    "can_rewind",
    "causal_mask",
    "check_parts",
    "choose_kernel",
    "cross_entropy",
    "dense",
    "document_mask",
    "flops_per_token",
    "for_batch",
    "for_work",
    "forward",
    "hidden_states",
    "inherit_params",
    "init_params",
    "logits",
    "loss_and_metrics",
    "make_part",
    "new_parameters",
    "parameter_shapes",
    "routed_experts",
    "token_losses",
    "weighted_values",
]
