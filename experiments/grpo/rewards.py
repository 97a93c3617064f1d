"""A reward function: the right sum, and as little else as possible."""

import re


def right_and_brief(prompt, completion):
    first, second = map(int, re.findall(r"(\d+) \+ (\d+)", prompt)[-1])
    is_right = re.findall(r"\d+", completion.text)[-1:] == [str(first + second)]
    has_ended = completion.finish_reason == "end"
    return is_right + 0.5 * has_ended - 0.02 * len(completion.ids)
