"""A roofline estimate of how long each stage of a run takes, from its settings and the device's peaks."""

from typing import NamedTuple

from jaxlm.adapt import chat_writer, replay
from jaxlm.model import flops_per_token, for_work
from jaxlm.run import rate
from jaxlm.run.config import RunConfig
from jaxlm.train.throughput import Device, this_device


class Efficiency(NamedTuple):
    """How a kind of device falls short of its peaks."""

    arithmetic: float
    """The share of its peak that a step's products reach."""
    float32: float
    """The same for scoring, which computes in float32."""
    layer_seconds: float
    """The overhead of one layer in one forward pass, whatever its size."""
    compile_seconds: float
    """To trace and compile one forward pass, with a scan over the layers."""
    layer_compile_seconds: float
    """What each unrolled layer adds to that for a training step."""


CPU = Efficiency(0.9, 0.9, 2e-4, 3.0, 1.0)
"""From SmolLM2-135M on two cores of an AMD EPYC."""
ACCELERATOR = Efficiency(0.45, 0.04, 8e-5, 3.0, 1.1)
"""From steps of SmolLM2-135M, GPT-2 and a Llama of 1.2B on an H100."""

BACKWARD, LORA_BACKWARD = 2, 1.2
"""In forward passes. Frozen matrices need no gradient of their own."""
STEP_BYTES = 40
"""What a step moves for each weight that learns: the weight, its gradient and Adam's two moments."""
FITTING_PASSES = 6
"""The student's step, the base's pass over the same text in more tokens, and the fit of the head."""
SCORING_PASSES = 2
"""Windows overlap by half."""
OTHER_TEST_TOKENS = 4000
"""The packaged sample's English, on which forgetting shows."""
RATE_TRIALS = 4


def stage_seconds(
    config: RunConfig, held_out_tokens: float, device: Device | None = None, devices: int = 1, done: int = 0
) -> dict[str, float]:
    """The seconds of each stage after preparation, in order, for a config with its defaults filled in.

    `done` steps are trained already. Tasks, test files and the work of a user's objective are not counted.
    """
    device, model, train = device or this_device(), config.model, config.train
    efficiency = CPU if device.is_cpu else ACCELERATOR
    devices = 1 if device.is_cpu else devices  # simulated ones share the cores
    forward = flops_per_token(model, config.row_length) / 3
    weights, step_tokens = forward / 2, train.batch_size * config.row_length
    learning = 0 if config.adapt.lora_rank else weights
    is_float32 = model.dtype == "float32"

    def seconds(tokens: float, calls: float, passes: float = 1, in_float32: bool = is_float32) -> float:
        flops = device.flops * devices * (efficiency.float32 if in_float32 else efficiency.arithmetic)
        overhead = model.layers * efficiency.layer_seconds + 4 * weights / devices / device.bandwidth
        return passes * (efficiency.compile_seconds + tokens * forward / flops + calls * overhead)

    def training(steps: float) -> float:
        passes = 1 + (LORA_BACKWARD if config.adapt.lora_rank else BACKWARD) + model.remat
        updates = steps * STEP_BYTES * learning / config.mesh.fsdp / device.bandwidth
        return seconds(steps * step_tokens, steps, passes) + updates

    steps = train.steps - done
    is_sampled = config.replay.share and not config.replay.files
    sampled = (
        min(replay.MOST_SAMPLED_TOKENS, config.replay.share * train.steps * step_tokens) if is_sampled else 0
    )
    sampled = sampled and max(sampled, replay.FEWEST_AT_ONCE * replay.SAMPLE_TOKENS)
    at_once = min(replay.MOST_AT_ONCE, max(replay.FEWEST_AT_ONCE, sampled // replay.SAMPLE_TOKENS // 2))
    decoding_steps, trial_steps = sampled / at_once, min(rate.MOST_STEPS, rate.TRIAL_SHARE * steps)
    validations = steps // train.validate_every + 1
    scored = held_out_tokens + OTHER_TEST_TOKENS * bool(config.base)
    scoring = seconds(SCORING_PASSES * scored, scored / step_tokens, in_float32=True)
    loop = for_work(model, train.steps * step_tokens // devices, calls=train.steps, training=True).layer_loop
    compiling = model.layers * efficiency.layer_compile_seconds * (loop == "unrolled")
    trial = chat_writer.TRIAL_PROMPTS  # a fluent base goes on to write them all, which cannot be foreseen
    fitted, searches = config.adapt.fit_tokens, config.optimizer.learning_rate == "auto"
    stages = {
        "Sampling the replay": sampled and seconds(sampled, decoding_steps),
        "Writing chats": config.synthetic.share
        and seconds(trial * chat_writer.REPLY_TOKENS, chat_writer.REPLY_TOKENS),
        "Labelling the replay": config.replay.divergence and sampled and seconds(sampled, sampled / 1024),
        "Fitting the new embeddings": fitted and seconds(fitted, fitted / 1024, FITTING_PASSES),
        "Scoring the base": scoring if config.base else 0,
        "Searching for the rate": searches and RATE_TRIALS * training(trial_steps),
        "Training": training(steps) + compiling + seconds(validations * held_out_tokens, 0),
        "Scoring the model": scoring,
    }
    return {name: time for name, time in stages.items() if time}
