"""Does a base learn to end its replies, and say the same in jaxlm, transformers and llama.cpp?"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import transformers

import jaxlm
from jaxlm.storage import write_text

HERE = Path(__file__).parent
QUESTIONS = [  # model-written
    "What is the capital of Japan?",
    "Name three fruits.",
    "Give me a synonym for happy.",
    "Why is the sky blue? Answer in one sentence.",
    "Write a short greeting for a new colleague.",
]
MOST_TOKENS = 64


def output_of(*command: object, given: str = "") -> str:
    words = list(map(str, command))
    return subprocess.run(words, input=given, stdout=subprocess.PIPE, text=True, check=True).stdout


def in_jaxlm(run: Path) -> list[dict]:
    flags = "--json", "--max-new-tokens", MOST_TOKENS
    lines = output_of(sys.executable, "-m", "jaxlm", "chat", run, *flags, given="\n/undo\n".join(QUESTIONS))
    return [json.loads(line) for line in lines.splitlines()]


def in_transformers(folder: Path) -> list[str]:
    pipeline = transformers.pipeline("text-generation", str(folder))
    chats = ([{"role": "user", "content": question}] for question in QUESTIONS)
    found = (pipeline(chat, max_new_tokens=MOST_TOKENS, do_sample=False) for chat in chats)
    return [each[0]["generated_text"][-1]["content"] for each in found]


def in_llama_cpp(file: Path) -> list[str]:
    """It lays the question out itself, by the file's template."""
    flags = f"--jinja -cnv -st --temp 0 -n {MOST_TOKENS} -c 256 -t 1 --no-display-prompt".split()
    flags += ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]  # its cache is float16 otherwise
    found = (output_of("llama-completion", "-m", file, *flags, "-p", question) for question in QUESTIONS)
    return [text.strip().removesuffix("[end of text]").strip() for text in found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="as for `jaxlm run`")
    parser.add_argument("--run", type=Path, default=Path("runs/chat_from_base"))
    parser.add_argument("--out", type=Path, default=HERE)
    arguments = parser.parse_args()

    result = jaxlm.run_config(HERE / "config.toml", arguments.run, arguments.overrides)
    with tempfile.TemporaryDirectory() as scratch:
        folder, file = Path(scratch, "model"), Path(scratch, "model.gguf")
        for target in folder, file:
            output_of(sys.executable, "-m", "jaxlm", "export", arguments.run, target, "--dtype", "float32")
        answers = zip(in_jaxlm(arguments.run), in_transformers(folder), in_llama_cpp(file), strict=True)
    replies = [
        {
            "question": turn["message"],
            "ends_by_itself": turn["finish_reason"] == "end",
            "jaxlm": turn["text"],
            "transformers": peer,
            "llama.cpp": other,
        }
        for turn, peer, other in answers
    ]
    summary = {key: result[key] for key in ("first_val_loss", "val_loss")} | {"replies": replies}
    write_text(arguments.out / "results.json", json.dumps(summary, indent=1) + "\n")
    print(json.dumps(summary, indent=1))


if __name__ == "__main__":
    main()
