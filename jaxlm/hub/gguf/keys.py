"""The metadata keys that both the writer and the reader use."""

from gguf import Keys

_TOKENS, _GENERAL = Keys.Tokenizer, Keys.General

END_IDS = (
    _TOKENS.EOS_ID,
    _TOKENS.EOT_ID,
    _TOKENS.EOM_ID,
    _TOKENS.FIM_SEP_ID,
    _TOKENS.FIM_REP_ID,
    _TOKENS.FIM_PAD_ID,
)
"""llama.cpp stops at the token of each of these roles."""
SAMPLING = {
    "temperature": _GENERAL.SAMPLING_TEMP,
    "top_k": _GENERAL.SAMPLING_TOP_K,
    "top_p": _GENERAL.SAMPLING_TOP_P,
    "min_p": _GENERAL.SAMPLING_MIN_P,
    "repetition_penalty": _GENERAL.SAMPLING_PENALTY_REPEAT,
}
OWN_KEY = "jaxlm.settings"
"""JSON for what GGUF has no key for, such as the token that opens raw text. Only jaxlm reads it."""
