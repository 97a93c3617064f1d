"""What `jaxlm run --dry-run` prints."""

import math
from collections.abc import Mapping
from typing import Any

from jaxlm.cli.output import table
from jaxlm.progress import Terminal, duration


def show_forecast(screen: Terminal, forecast: Mapping[str, Any]) -> None:
    mesh, estimated, memory = forecast["mesh"], forecast["estimated"], forecast["bytes_per_device"]
    every, learning = forecast["parameters"], forecast["learning_parameters"]
    screen.print(
        f"{every:,} parameters{f', of which {learning:,} learn' * (learning != every)}. The vocabulary has "
        f"{'about ' * ('vocab_size' in estimated)}{forecast['vocab_size']:,} entries."
    )
    screen.print(
        f"{forecast['tokens']:,} tokens in {forecast['steps']:,} steps: {forecast['flops']:.2e} FLOPs."
    )
    if forecast["epochs"] is None:
        screen.print(f"Epochs are unknown. {forecast['why_no_epochs'] or 'There is no text.'}")
    else:
        known = "estimated from a sample" if "epochs" in estimated else "counted in the store"
        screen.print(f"{forecast['epochs']:,.2f} epochs of {forecast['data_tokens']:,} tokens, {known}.")

    axes = " × ".join(f"{axis} {size}" for axis, size in mesh.items())
    screen.print(
        f"\n{math.prod(mesh.values()):,} × {forecast['device']} ({axes}), "
        f"with {forecast['rows_per_device']:,} sequence(s) on each at a time.\n"
    )
    sizes = [(part, f"{size / 2**20:,.0f}") for part, size in memory.items() if size]
    screen.print(table(["Peak memory per device", "MiB"], sizes), "")
    times = forecast["stage_seconds"] | {"total": forecast["seconds"]}
    screen.print(table(["Stage", "Roughly"], ((name, duration(each)) for name, each in times.items())))
    if memory["total"] > forecast["device_bytes"]:
        screen.print(
            f"\nThat is more than the {forecast['device_bytes'] / 2**20:,.0f} MiB that a run may take there. "
            "Lower train.micro_batch_size, set model.remat=true or adapt.lora_rank, or raise mesh.fsdp."
        )
