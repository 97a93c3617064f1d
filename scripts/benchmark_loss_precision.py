"""How far the bfloat16 loss and its gradients are from float32, for a trained model on real text.

python scripts/benchmark_loss_precision.py TEXT [--model ID] [--tokens 512]

The loss alone is measured: all forms get the same final hidden states, rounded to bfloat16. Errors are the
norm of the difference over the norm of the reference, which is computed in float64. Set PYTHONPATH to
measure another checkout.
"""

import argparse
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxlm
from jaxlm.kernels.loss import summed_loss
from jaxlm.model.decoder import head_matrix


def relative_error(found, expected):
    return float(np.linalg.norm(np.float64(found) - expected) / np.linalg.norm(expected))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=int, default=512)
    given = parser.parse_args()
    model = jaxlm.load(given.model, dtype="float32")
    ids = np.array(model.tokenizer.encode(given.text.read_text()[: 20 * given.tokens])[: given.tokens + 1])
    read = jax.jit(lambda params: jaxlm.hidden_states(model.config, params, ids[None, :-1])[0])
    hidden, head = read(model.params).astype(jnp.bfloat16), head_matrix(model.config, model.params)

    states, table = np.float64(hidden[0]), np.float64(head)
    log_probs = states @ table.T
    log_probs -= np.logaddexp.reduce(log_probs, axis=1, keepdims=True)
    places = np.arange(len(states))
    cases = {
        "the text": (ids[1:], np.ones(len(states))),
        "its tokens above 99%": (ids[1:], log_probs[places, ids[1:]] > np.log(0.99)),
        "the least likely tokens": (log_probs.argmin(axis=1), np.ones(len(states))),
    }
    measure = jax.jit(jax.value_and_grad(lambda *arguments: summed_loss(2**27, None, *arguments), (0, 1)))
    found = {}
    for name, (labels, weights) in cases.items():
        loss, (of_head, of_hidden) = measure(head, hidden, labels[None], np.float32(weights)[None])
        residuals = np.exp(log_probs)
        residuals[places, labels] -= 1
        residuals *= weights[:, None]
        expected = -(weights * log_probs[places, labels]).sum()
        found[name] = {
            "tokens": int(weights.sum()),
            "mean_loss": expected / weights.sum(),
            "loss": relative_error(loss, expected),
            "head_gradient": relative_error(of_head, residuals.T @ states),
            "hidden_gradient": relative_error(of_hidden[0], residuals @ table),
        }
    print(json.dumps(found))


if __name__ == "__main__":
    main()
