"""`[model]`: the decoder's sizes and features, and what follows from them for each layer."""

from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from jaxlm.config import Config, is_user_code
from jaxlm.model.part_configs import (
    DeltaNetConfig,
    Layers,
    LongRope,
    PartConfig,
    Parts,
    RopeScaling,
    Size,
    Yarn,
)

HOW_COMPUTED = frozenset({"kernel", "remat", "products", "layer_loop"})
"""The keys that change how a result is computed, and not the result."""
ADJUSTABLE = HOW_COMPUTED | {
    *("vocab_size", "context", "dropout", "init_std", "dtype", "attention", "block", "parts"),
    *("window", "window_layers", "rope_theta", "rope_scaling", "rope_factor", "local_rope_theta"),
    *("experts_per_token", "balancing_weight"),
}
"""The keys that may differ from those of the base whose weights a run starts from."""


class ModelConfig(Config):
    """The decoder. The defaults are a small Llama."""

    vocab_size: Size | None = None
    """Entries in the embedding table. A run takes the tokenizer's size if unset."""
    context: Size = 256
    """The most tokens that the model reads at once."""
    layers: int = Field(default=4, gt=0, le=4096)
    """Blocks of attention and MLP."""
    width: Size = 128
    """Size of the residual stream."""
    heads: Size = 4
    """Query heads."""
    kv_heads: Size | None = None
    """Key-value heads: `heads` if unset, fewer for grouped-query attention, 1 for multi-query."""
    head_size: Size | None = None
    """`width / heads` if unset."""
    mlp_width: Size | None = None
    """4 × width if unset; with a gate 8/3 × width, rounded up to a multiple of 64."""
    mlp: Literal["swiglu", "geglu", "gelu", "gelu_tanh"] = "swiglu"
    """`gelu_tanh` is GPT-2's approximation, and `geglu` is Gemma's gate with it."""
    experts: Size | None = None
    """Makes the MLP a mixture of this many gated experts."""
    experts_per_token: PositiveInt = 2
    """How many of them a token uses."""
    expert_width: Size | None = None
    """The size of each expert's hidden layer. `mlp_width` if unset."""
    expert_layers: Layers | None = None
    """The layers with experts: indices such as `[1, 3]`, or a slice such as `"1::2"`. All if unset."""
    experts_beside_mlp: bool = False
    """Whether the experts add to the MLP, as in Gemma 4, and do not replace it."""
    normalize_router: bool = True
    """Whether the weights of a token's experts are scaled to sum to 1."""
    balancing_weight: NonNegativeFloat = 0.01
    """The weight of the load-balancing loss, in training."""
    norm: Literal["rms", "layer", "offset_rms"] = "rms"
    """RMSNorm, LayerNorm, or Gemma's RMSNorm, which multiplies by 1 + its weights."""
    block_layout: Literal["pre_norm", "post_norm", "sandwich", "parallel"] = "pre_norm"
    """Norms before attention and the MLP, after them (OLMo 2), both (Gemma), or one for the two (Cohere)."""
    norm_epsilon: PositiveFloat = 1e-5
    """Added to the variance."""
    positions: Literal["rotary", "learned", "none"] = "rotary"
    """The position encoding."""
    rope_theta: PositiveFloat = 10_000.0
    """Base of the rotary wavelengths."""
    rope_scaling: RopeScaling | None = None
    """Llama 3's scaling for long contexts."""
    rope_factor: PositiveFloat = 1.0
    """Linear scaling: every rotation is this much slower."""
    yarn: Yarn | None = None
    """YaRN's scaling for long contexts."""
    long_rope: LongRope | None = None
    """LongRoPE's scaling for long contexts."""
    rope_share: float = Field(default=1.0, gt=0, le=1)
    """The share of each head's channels that rotate, as in Phi-4-mini."""
    rope_frequency_share: float = Field(default=1.0, gt=0, le=1)
    """The share of the rotations that turn, fastest first, as in Gemma 4. The others stand still."""
    rope_interleaved: bool = False
    """Whether neighbouring channels rotate together, as in Cohere, and not the two halves."""
    rope_layers: Layers | None = None
    """The layers that rotate, as in SmolLM3. The others have no positions. All if unset."""
    local_rope_theta: PositiveFloat | None = None
    """If set, layers with a window take this base and no scaling, as in Gemma 3."""
    window: Size | None = None
    """Sliding-window attention: a token reads only this many tokens, itself included."""
    window_layers: Layers | None = None
    """The layers with that window. All if unset."""
    bias: Literal["none", "qkv", "all"] = "none"
    """Which layers have biases: `qkv` as in Qwen2, `all` as in GPT-2."""
    qk_norm: bool | Literal["full", "layer"] = False
    """RMSNorm on each head's queries and keys (Qwen3), on all at once (`full`), or LayerNorm on each."""
    attention_scalar: PositiveInt | None = None
    """Attention scores are divided by the root of this. The head size if unset."""
    attention_soft_cap: PositiveFloat | None = None
    """Attention scores become cap · tanh(score ÷ cap)."""
    attention_gate: bool = False
    """Whether the query projection also gives a sigmoid gate for attention's output, as in Qwen3.5."""
    value_norm: bool = False
    """RMSNorm with no weights on each head's values, as in Gemma 4."""
    global_layers: Layers | None = None
    """The layers that the next three keys are for: in Gemma 4, those without a window. All if unset."""
    global_head_size: Size | None = None
    """Their `head_size`, if it differs."""
    global_kv_heads: Size | None = None
    """Their `kv_heads`, if it differs."""
    keys_as_values: bool = False
    """Whether their key projection gives the values too."""
    shared_kv_layers: Size | None = None
    """So many last layers read the keys and values of the last earlier layer of their kind."""
    shared_kv_mlp_width: Size | None = None
    """Their `mlp_width`, if it differs."""
    per_layer_width: Size | None = None
    """The size of an embedding of the token that each layer is given, as in the small Gemma 4."""
    scale_layers: bool = False
    """Whether each layer multiplies the residual stream by a stored number, which is not trained."""
    delta_net: DeltaNetConfig | None = None
    """Puts gated DeltaNet, a linear attention, in the place of attention."""
    delta_layers: Layers | None = None
    """The layers with DeltaNet. All if unset."""
    scale_embedding: bool = False
    """Whether the embedding is multiplied by √width, as in Gemma."""
    logit_scale: PositiveFloat = 1.0
    """Multiplies the logits, as in Cohere."""
    logit_soft_cap: PositiveFloat | None = None
    """Logits become cap · tanh(logit ÷ cap)."""
    tied_head: bool = True
    """Whether the output layer is the embedding."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """On the embedding and on each block's two outputs, in training."""
    init_std: PositiveFloat = 0.02
    """Deviation of the first weights. Those that write to the residual stream get this ÷ √(2·layers)."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The compute dtype. `auto` is float32 on CPU, else bfloat16. Training keeps float32 weights."""
    kernel: Literal["auto", "plain", "cudnn", "cudnn_packed", "cudnn_causal", "tokamax", "splash"] = "auto"
    """The attention kernel. `auto` takes one by rule, and checks it. Only `plain` holds after training."""
    products: Literal["auto", "separate", "fused"] = "auto"
    """`fused` decodes from a copy of the weights with Q, K and V joined. `auto` does on an accelerator."""
    layer_loop: Literal["auto", "scan", "unrolled"] = "auto"
    """`scan` compiles one layer for all, and `unrolled` runs faster. `auto` goes by the amount of work."""
    remat: bool = False
    """Gradient checkpointing: recompute each block in the backward pass, to save memory."""
    attention: str | None = None
    """Short for `parts.attention.code`."""
    block: str | None = None
    """Short for `parts.block.code`."""
    parts: Parts = Parts()
    """Your own block, attention, MLP, norm or positions."""

    @field_validator("mlp", "norm", "positions", mode="before")
    @classmethod
    def _point_to_parts(cls, value: Any, info: Any) -> Any:
        if isinstance(value, str) and is_user_code(value):
            raise ValueError(f"name your own code in model.parts.{info.field_name}.code")
        return value

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.head_size is None and self.width % self.heads:
            raise ValueError(f"width {self.width} must be a multiple of heads {self.heads}, or set head_size")
        if self.heads % self.num_kv_heads:
            raise ValueError(f"heads {self.heads} must be a multiple of kv_heads {self.kv_heads}")
        if self.heads % (self.global_kv_heads or 1):
            raise ValueError(f"heads {self.heads} must be a multiple of global_kv_heads")
        for size in self.head_dim, self.global_head_size or self.head_dim:
            if self.positions == "rotary" and size % 2:
                raise ValueError(f"rotary positions need an even head size, not {size}")
        if self.positions != "rotary" and self.rope_scaling:
            raise ValueError("rope_scaling needs rotary positions, so leave it out")
        return self

    @model_validator(mode="after")
    def _check_rope(self) -> Self:
        if self.rope_share != 1 and (self.rope_dim % 2 or not self.rope_dim):
            raise ValueError(f"rope_share must leave an even number of channels, not {self.rope_dim}")
        if not (self.yarn or self.long_rope):
            return self
        others = self.rope_scaling or self.rope_factor != 1 or self.local_rope_theta
        if others or (self.yarn and self.long_rope) or self.positions != "rotary":
            raise ValueError("yarn and long_rope each need rotary positions with no other scaling")
        rope, pairs = self.long_rope, self.rope_dim // 2
        if rope and {len(rope.short_factors), len(rope.long_factors)} != {pairs}:
            raise ValueError(f"long_rope needs {pairs} short and long factors, one for each pair of channels")
        return self

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        selections = {
            f"{name}_layers": getattr(self, f"{name}_layers")
            for name in ("window", "rope", "expert", "delta", "global")
        }
        selections |= {f"parts.{role}.layers": part.layers for role, part in self.parts if part}
        for key, layers in selections.items():
            if isinstance(layers, tuple) and not all(-self.layers <= n < self.layers for n in layers):
                raise ValueError(f"{key} must lie between 0 and {self.layers - 1}, the last layer")
            if (key.startswith("parts") or isinstance(layers, str)) and not self.select(layers):
                raise ValueError(f"{key} selects none of the {self.layers} layers")
        for role in ("attention", "block"):
            if getattr(self, role) and getattr(self.parts, role):
                raise ValueError(f"{role} is short for parts.{role}.code, so give only one of them")
        if self.window_layers and not self.window:
            raise ValueError("window_layers needs a window")
        if self.delta_layers and not self.delta_net:
            raise ValueError("delta_layers needs delta_net")
        if not self.experts and (self.expert_layers or self.expert_width or self.experts_beside_mlp):
            raise ValueError("expert_layers, expert_width and experts_beside_mlp need a number of experts")
        if self.experts and self.experts_per_token > self.experts:
            raise ValueError(f"experts_per_token must not be above experts, which is {self.experts}")
        if self.experts and not self.is_gated:
            raise ValueError('experts are gated, so set mlp to "swiglu" or "geglu"')
        return self

    @model_validator(mode="after")
    def _check_sharing(self) -> Self:
        if self.shared_kv_mlp_width and not self.shared_kv_layers:
            raise ValueError("shared_kv_mlp_width needs shared_kv_layers")
        if self.shared_kv_layers and self.delta_net:
            raise ValueError("delta_net has no keys and values for shared_kv_layers")
        if None in self.kv_sources.values():
            raise ValueError("shared_kv_layers must leave an earlier layer of each kind to read from")
        return self

    def select(self, layers: Layers | None) -> tuple[int, ...]:
        """The indices that a selection stands for, in order."""
        every = range(self.layers)
        if isinstance(layers, str):
            return tuple(every[slice(*(int(end) if end else None for end in layers.split(":")))])
        return tuple(n for n in every if layers is None or n in layers or n - self.layers in layers)

    def for_inference(self) -> Self:
        """Without the choices that suited one run's hardware and work. `plain` is right everywhere."""
        kernel = "plain" if self.kernel == "plain" else "auto"
        return self.model_copy(update={"kernel": kernel, "layer_loop": "auto"})

    def layer(self, index: int) -> "LayerConfig":
        """The settings as one layer sees them: its own window, positions, experts and parts."""

        def has(layers: Layers | None) -> bool:
            return layers is None or index in self.select(layers)

        own: dict[str, Any] = {"index": index, "attention": None, "block": None}
        own["parts"] = Parts(**{role: part for role, part in self.own_parts.items() if has(part.layers)})
        if not has(self.window_layers):
            own["window"] = None
        elif self.window and self.local_rope_theta:
            own |= {"rope_theta": self.local_rope_theta, "rope_scaling": None}
            own |= {"rope_factor": 1.0, "rope_frequency_share": 1.0}
        if self.positions == "rotary" and not has(self.rope_layers):
            own["positions"] = "none"
        if not has(self.expert_layers):
            own |= {"experts": None, "experts_beside_mlp": False}
        if not has(self.delta_layers):
            own["delta_net"] = None
        if has(self.global_layers):
            own["head_size"] = self.global_head_size or self.head_size
            own["kv_heads"] = self.global_kv_heads or self.kv_heads
        else:
            own["keys_as_values"] = False
        sources = self.kv_sources
        own["lends_kv"] = index in sources.values()
        if index in sources:
            own["mlp_width"] = self.shared_kv_mlp_width or self.mlp_width
        else:
            own["shared_kv_layers"] = None
        return LayerConfig.model_construct(**dict(self) | own)

    @property
    def kv_sources(self) -> dict[int, int | None]:
        """For each of the `shared_kv_layers`, the layer whose keys and values it reads."""
        if not self.shared_kv_layers:
            return {}
        first = max(0, self.layers - self.shared_kv_layers)
        selections = [
            set(self.select(layers)) for layers in (self.window_layers, self.global_layers, self.rope_layers)
        ]
        kinds = [tuple(n in layers for layers in selections) for n in range(self.layers)]
        last = {kind: n for n, kind in enumerate(kinds[:first])}
        return {n: last.get(kinds[n]) for n in range(first, self.layers)}

    @property
    def layer_configs(self) -> list["LayerConfig"]:
        return [self.layer(index) for index in range(self.layers)]

    @property
    def own_parts(self) -> dict[str, PartConfig]:
        """The user's parts by role, whether named in the short form or the long."""
        short = {"attention": self.attention, "block": self.block}
        named = {role: PartConfig.model_construct(code=code) for role, code in short.items() if code}
        return named | {role: part for role, part in self.parts if part}

    @property
    def user_code(self) -> tuple[str, ...]:
        """Every `module:object` that building the model imports."""
        return tuple(part.code for part in self.own_parts.values())

    @property
    def vocab_dim(self) -> int:
        if self.vocab_size is None:
            raise ValueError("Set vocab_size in the ModelConfig, to the tokenizer's size or more.")
        return self.vocab_size

    @property
    def num_kv_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_dim(self) -> int:
        return self.head_size or self.width // self.heads

    @property
    def rope_dim(self) -> int:
        return int(self.head_dim * self.rope_share)

    @property
    def mlp_dim(self) -> int:
        return self.mlp_width or (-(-self.width // 24) * 64 if self.is_gated else 4 * self.width)

    @property
    def is_gated(self) -> bool:
        return self.mlp in ("swiglu", "geglu")

    @property
    def expert_dim(self) -> int:
        return self.expert_width or self.mlp_dim

    @property
    def active_mlp_dim(self) -> int:
        """The hidden units that one token uses."""
        if not self.experts:
            return self.mlp_dim
        return self.experts_per_token * self.expert_dim + self.experts_beside_mlp * self.mlp_dim

    @property
    def projected_heads(self) -> dict[str, int]:
        """The heads that each of a layer's attention projections gives."""
        own = () if self.shared_kv_layers else ("key",) if self.keys_as_values else ("key", "value")
        return {"query": self.heads * (1 + self.attention_gate)} | dict.fromkeys(own, self.num_kv_heads)

    @property
    def compute_dtype(self) -> jnp.dtype:
        automatic = "float32" if jax.default_backend() == "cpu" else "bfloat16"
        return jnp.dtype(automatic if self.dtype == "auto" else self.dtype)


class LayerConfig(ModelConfig):
    """One layer's settings, which a part holds as its `config`."""

    index: int | None = None
    """None while one trace stands for several layers. Parts read `layer_index`."""
    lends_kv: bool = False
    """Whether later layers read its keys and values."""

    def without_index(self) -> Self:
        return self.model_copy(update={"index": None})
