"""Corpora that can be asked for by name."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from jaxlm.corpus.archives import unpack
from jaxlm.corpus.streams import CorpusFile
from jaxlm.errors import UserError
from jaxlm.progress import console


@dataclass(frozen=True)
class NamedCorpus:
    file: str
    url: str | None = None
    """Where its makers publish it. None for what ships in the package."""
    sha256: str | None = None
    credit: str = ""
    parallel: bool = True
    content_sha256: str | None = None
    """Of the files in an archive that is built on demand, so that its own bytes may change."""


NAMED_CORPORA = {
    "sample": NamedCorpus("sample", credit="Model-written stories, for demonstration only."),
    "tinyshakespeare": NamedCorpus(
        "input.txt",
        "https://raw.githubusercontent.com/karpathy/char-rnn/"
        "6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare/input.txt",
        "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
        credit="Tiny Shakespeare, compiled by Andrej Karpathy. Public domain.",
        parallel=False,
    ),
    "ntrex128": NamedCorpus(
        "ntrex128.tar.gz",
        "https://github.com/MicrosoftTranslator/NTREX/archive/8561f6a622db9edad1217683e5c83daefd8bb2bf.tar.gz",
        credit="NTREX-128, by Federmann, Kocmi and Xin (2022). CC BY-SA 4.0.",
        content_sha256="f505008855720502bfd3de6119308e610a982a3f5d94cb186cf6b22af33d20a7",
    ),
    "flores200": NamedCorpus(
        "flores200_dataset.tar.gz",
        "https://dl.fbaipublicfiles.com/nllb/flores200_dataset.tar.gz",
        "b8b0b76783024b85797e5cc75064eb83fc5288b41e9654dabc7be6ae944011f6",
        credit="FLORES-200, by the NLLB Team et al. (2022). CC BY-SA 4.0.",
    ),
}


def is_named(pattern: str) -> bool:
    """Whether it names a corpus or a part of one, as `flores200:dev` does. A name wins over a path."""
    return pattern.partition(":")[0] in NAMED_CORPORA


def local_copy(name: str) -> Path | None:
    """`$JAXLM_DATA/<name>`, if that is a folder."""
    root = os.environ.get("JAXLM_DATA")
    folder = Path(root or "").expanduser() / name
    return folder if root and folder.is_dir() else None


def fetch_corpus(name: str) -> Path:
    """The corpus's file or folder: under `$JAXLM_DATA/<name>/` if that exists, or else downloaded once."""
    corpus = NAMED_CORPORA.get(name)
    if corpus is None:
        raise UserError(f"There is no corpus called {name}. Use one of {', '.join(NAMED_CORPORA)}.")
    if corpus.url is None:
        return Path(__file__).parent / corpus.file
    if folder := local_copy(name):
        return folder / corpus.file if (folder / corpus.file).exists() else folder
    path = _download(name, corpus.url, corpus.file, corpus.sha256)
    if corpus.content_sha256:
        try:
            if content_sha256(path) != corpus.content_sha256:
                raise UserError("another checksum")
        except UserError as error:
            path.unlink()
            raise UserError(
                f"The download of {name} has a wrong checksum, and was deleted. Run the command again."
            ) from error
    return path


def content_sha256(archive: Path) -> str:
    """A checksum of the names and lines of an archive's text files, whatever their folders and line ends."""
    digest = hashlib.sha256()
    files = {Path(file.path).name: file.data or b"" for file in unpack(CorpusFile.local(archive))}
    for name in sorted(name for name in files if name.endswith((".txt", ".tsv"))):
        digest.update(name.encode() + b"\0" + files[name].replace(b"\r\n", b"\n") + b"\0")
    return digest.hexdigest()


def _download(name: str, url: str, file: str, sha256: str | None) -> Path:
    import pooch  # slow to import, and seldom needed

    folder = pooch.os_cache("jaxlm") / name
    if not (folder / file).exists():
        console.print(f"Downloading {name} from {url}")
    pooch.get_logger().setLevel("WARNING")
    downloader = pooch.HTTPDownloader(progressbar=console.is_terminal, timeout=30)
    try:
        return Path(pooch.retrieve(url, sha256, file, folder, downloader=downloader))
    except (OSError, ValueError) as error:
        cause = "its checksum is wrong" if type(error) is ValueError else type(error).__name__
        raise UserError(
            f"Cannot download {name} ({cause}). Try again, or save {url} as $JAXLM_DATA/{name}/{file}."
        ) from error
