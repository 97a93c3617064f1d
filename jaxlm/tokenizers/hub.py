"""Download from the Hugging Face hub, and report its failures in one line."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import disable_progress_bars

from jaxlm.errors import UserError


def download(repository: str, patterns: Sequence[str], show_progress: bool = True) -> Path:
    """The cached folder with the repository's files that match `patterns`, fetched if need be."""
    with hub_errors(repository), nullcontext() if show_progress else disable_progress_bars():
        return Path(huggingface_hub.snapshot_download(repository, allow_patterns=list(patterns)))


@contextmanager
def hub_errors(repository: str) -> Iterator[None]:
    """Turn an unknown or gated repository, or a hub out of reach, into a `UserError`."""
    try:
        yield
    except (errors.HFValidationError, errors.HTTPError, OSError) as error:
        # The client wraps the hub's answer in another error when its cache cannot help either.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        match cause:
            case errors.GatedRepoError():
                problem = "is gated. Accept its terms on huggingface.co, then run `hf auth login`"
            case errors.RepositoryNotFoundError() | errors.HFValidationError():
                problem = "is no path here and no public hub id. Check the spelling, or run `hf auth login`"
            case errors.HfHubHTTPError():
                problem = (
                    f"is no path here, and the hub refused it (HTTP {cause.response.status_code}). "
                    "Check the spelling and your access, or give a local folder"
                )
            case OSError() if cause is error and not isinstance(error, ConnectionError):
                raise  # such as a full disk
            case _:
                problem = (
                    "is no path here, and the hub is out of reach. Check the network, or give a local folder"
                )
        raise UserError(f"{repository} {problem}.") from error
