"""The settings of `[evaluate]` and of `jaxlm eval`."""

from pydantic import Field, NonNegativeInt, PositiveInt

from jaxlm.config import Config, Names


class EvaluationConfig(Config):
    """What a run measures when it ends, beside bits per byte on its held-out text."""

    files: Names = ()
    """More text to score in bits per byte: files, folders or named corpora, read as `[corpus]` is."""
    premium_on: str | None = None
    """A parallel corpus on which to report the tokenizer's premium. `sample` if unset and there is a base."""
    languages: Names = ()
    """The languages to take from `premium_on`, from corpora in `files` and from `tasks`. All if empty."""
    max_bytes: PositiveInt | None = None
    """Score only about this much of each source, from its start."""
    context: int | None = Field(default=None, ge=2)
    """The window that slides over long documents. The length of a training sequence if unset."""
    pairs: Names = ()
    """Tables of minimal pairs, with the columns `good` and `bad`."""
    tasks: Names = ()
    """Tasks by name, such as `xcopa` or `translate:ntrex128`, multiple-choice tables, or the harness's."""
    shots: NonNegativeInt | None = None
    """Solved examples before each question. The task's own number if unset."""
    limit: PositiveInt | None = None
    """Score only this many items of each task, each table of pairs and the wording test's terms."""
    source_language: str = "eng_Latn"
    """What the translation tasks translate from."""
    wording: Names = ()
    """Corpora in two varieties, whose sentences make the wording test."""
    terms: str | None = None
    """A table of terms for the wording test, with a column for each variety. OpenCC's phrases if unset."""
    varieties: Names = ()
    """The two columns of `terms`, the one to prefer first. Found from its header if empty."""
    sentences_per_term: PositiveInt = 5
    """The most sentences that the wording test takes for a term from each side."""
    replies: Names | None = None
    """Files of prompts, to measure replies. If unset, a run on a chat model makes its own; `[]` is off."""
    reply_tokens: PositiveInt | None = None
    """The longest reply. If unset, 96 in a run on a chat model and otherwise 256."""
    include_path: Names = ()
    """Folders with harness tasks of your own. They can run code."""
    chat_template: bool | None = None
    """Ask through the model's chat template. If unset, `prompts` and your tables do, but not the harness."""
    system: str | None = None
    """A system prompt for replies, your tables and the harness's tasks."""
    thinking: bool | None = None
    """The chat template's `enable_thinking`. If unset, off; in the harness, the template's default."""
    think_end: str | None = None
    """An answer is what follows this. `</think>` if unset and the chat template has it."""
    generation: str | None = None
    """Settings for the harness's generation tasks, as in `max_gen_toks=512,temperature=0.6`."""
    run_generated_code: bool = False
    """Allow the harness's tasks that run what the model writes, such as HumanEval."""
    prompts: Names = ()
    """Texts to continue, or for a chat model to answer, with the settings of `[generate]`."""
    custom: Names = ()
    """`module:object` of your own functions from a `LanguageModel` to anything that JSON can hold."""
