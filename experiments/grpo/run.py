"""Train with GRPO, and again with a kill on the way. It writes results.json.

python experiments/grpo/run.py [KEY=VALUE ...]
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import jaxlm
from jaxlm.model.params import weights_fingerprint
from jaxlm.run.folder import RunFolder

KILL_AFTER_STEP = 10


def write_prompts(path):
    turns = [
        [("system", "Answer."), ("user", f"What is {a} + {b}?"), ("assistant", str(a + b))]
        for a in range(2, 20)
        for b in range(2, 10)
    ]
    chats = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns]
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(chat) + "\n" for chat in chats))


def command(folder):
    return [sys.executable, "-m", "jaxlm", "run", "config.toml", *sys.argv[1:], "--out", folder]


def main():
    os.chdir(Path(__file__).parent)
    write_prompts(Path("runs/sums.jsonl"))
    subprocess.run(command("runs/whole"), check=True)

    killed, process = RunFolder("runs/killed"), subprocess.Popen(command("runs/killed"))
    while process.poll() is None and all(line["step"] < KILL_AFTER_STEP for line in killed.read_metrics()):
        time.sleep(0.5)
    process.kill()
    process.wait()
    resumed_from = killed.checkpoints().steps[-1]
    subprocess.run(command("runs/killed"), check=True)

    lines = [line for line in RunFolder("runs/whole").read_metrics() if "reward" in line]
    results = {key: [round(line[key], 3) for line in lines] for key in ("reward", "reply_tokens", "kl")}
    weights = {name: weights_fingerprint(jaxlm.load(f"runs/{name}").params) for name in ("whole", "killed")}
    results |= {"resumed_from": resumed_from, "weights": weights}
    Path("results.json").write_text(json.dumps(results) + "\n")
    print(results)


if __name__ == "__main__":
    main()
