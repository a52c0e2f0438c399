"""A user's file with what it needs from its folder, packed for other machines."""

from __future__ import annotations

import ast
import atexit
import logging
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

from dataprep.runtime.userfile.errors import OUR_PACKAGES
from dataprep.runtime.userfile.loading import ZOO, existing_file, load_user_file, zoo_of

MAX_SHIPPED_FILE_BYTES = 64 << 20
# A corpus may well mention a password, and files that hold credentials are small.
_MAX_CREDENTIAL_BYTES = 64 << 10
_CREDENTIAL_NAME = re.compile(
    r"(?i)(?<![a-z])(credentials?|creds|secrets?|passw(or)?ds?|service[-_]?account|kubeconfig"
    r"|(api|access|private)[-_]?keys?|id_(rsa|dsa|ecdsa|ed25519))(?![a-z])"
    r"|(^|/)(token(\.\w+)?|kaggle\.json)$"
    r"|\.(pem|key|p12|pfx|jks|keytab|env)$"
)
_CREDENTIAL_CONTENT = re.compile(
    rb"-----BEGIN [A-Z ]*PRIVATE KEY|\w://[\w.%-]+:[^\s/@{$]+@|"
    rb"(?im:(secret|passw(or)?d|(api|access|account|private|secret)[-_]?key(_secret)?"
    rb"|(access|auth|api|refresh|session|hf)[-_]?token|(^|[\s\"'])token)[\"']?[ \t]*[:=][ \t]*"
    # A vocabulary maps the word "password" to a number.
    rb"[\"']?(?![\d.]+\b)[^\s\"',<\[{$]{6})"
)

log = logging.getLogger("dataprep")


@dataclass(frozen=True)
class Bundle:
    """A user's Python file, with the files from its folder that it imports or names in a string.

    Attributes:
        main: The name of the main file.
        files: The content of each file, by its path relative to the main file's folder.
        left_out: The reason for each file that the code names and that is not among `files`.
        path: Where the main file was when it was packed.
        working_folder: Where the user was at that time.
        zoo: The folder that was given for `model_zoo`. Its files are packed under that name.
    """

    main: str
    files: dict[str, bytes]
    left_out: dict[str, str] = field(default_factory=dict)
    path: str = ""
    working_folder: str = ""
    zoo: str | None = None

    @classmethod
    def of(cls, path: str | os.PathLike[str], zoo: str | None = None) -> Bundle:
        """Pack the file at `path`, without running it."""
        main = existing_file(path)
        roots = {"": main.parent, ZOO: zoo_of(main, zoo) or main.parent / ZOO}
        files: dict[str, bytes] = {}
        left_out: dict[str, str] = {}
        waiting = [("", main)]
        while waiting:
            root, file = waiting.pop()
            name = Path(root, file.relative_to(roots[root])).as_posix()
            if name in files:
                continue
            content = file.read_bytes()
            if file == main or file.suffix == ".py":
                texts, imports = _mentions(content)
                folders = {file.parent} if root else {main.parent, file.parent}
                waiting += [(root, one) for one in _sibling_modules(texts, imports, folders)]
                for text, named, obstacle in _named_files(texts, folders):
                    if obstacle:
                        left_out[text] = obstacle
                    else:
                        waiting.append((root, named))
                waiting += [(ZOO, one) for one in _zoo_modules(imports, roots[ZOO])]
            elif _is_credential(name, content):
                left_out[name] = "looks like a credential"
                continue
            files[name] = content
        return cls(main.name, files, left_out, str(main), os.getcwd(), zoo)

    @property
    def code(self) -> dict[str, bytes]:
        """The Python files, in the order of their names."""
        names = sorted(self.files)
        return {n: self.files[n] for n in names if n == self.main or n.endswith(".py")}

    @property
    def texts(self) -> set[str]:
        """The strings in the code, any of which may name a file."""
        return {text for source in self.code.values() for text in _mentions(source)[0]}

    def announce(self, destination: str) -> None:
        """Log which files go to `destination`, such as "the executors", and which do not."""
        log.info("Sending to %s: %s.", destination, ", ".join(sorted(self.files)))
        for name, reason in sorted(self.left_out.items()):
            log.warning(
                "%s %s, so it is not sent to %s. If the code needs it there, provide it on a "
                "shared volume or as your cluster provides secrets.",
                *(name, reason, destination),
            )

    def mentions(self, name: str) -> bool:
        """Return whether `name` is a word of the code, which is cheaper than loading the file."""
        return any(re.search(rb"\b%b\b" % name.encode(), code) for code in self.code.values())

    def load(self) -> ModuleType:
        """Run the main file, and return it as a module."""
        main = self.locate()
        return load_user_file(main, self.zoo if main == Path(self.path) else None)

    def locate(self) -> Path:
        """Return the main file for a worker to load, and change to the folder that it expects.

        That is the file itself, or a copy where it is out of reach or was edited during the job.
        """
        if os.path.isfile(self.path) and Bundle.of(self.path, self.zoo).code == self.code:
            if os.path.isdir(self.working_folder):
                os.chdir(self.working_folder)
            return Path(self.path)
        # Spark cleans its own folder even when this process is killed.
        scratch = os.environ.get("SPARK_LOCAL_DIRS", "").partition(",")[0] or None
        folder = tempfile.TemporaryDirectory(
            prefix="dataprep-code-", dir=scratch, ignore_cleanup_errors=True
        )
        atexit.register(folder.cleanup)
        main = self.unpack(folder.name)
        os.chdir(main.parent)
        return main

    def unpack(self, folder: str | os.PathLike[str]) -> Path:
        """Write the files under `folder`, and return the main file's path."""
        for name, content in self.files.items():
            target = Path(folder, name)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content)
        return Path(folder, self.main)


def _is_credential(name: str, content: bytes) -> bool:
    is_small = len(content) <= _MAX_CREDENTIAL_BYTES
    return is_small and bool(_CREDENTIAL_NAME.search(name) or _CREDENTIAL_CONTENT.search(content))


def _mentions(source: bytes) -> tuple[set[str], set[str]]:
    """Return the strings in the code, and the names that may be modules which it imports."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:  # Loading the file reports it, with the line.
        nodes = []
    texts = {n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)}
    imports = {n.name for n in nodes if isinstance(n, ast.alias)}
    froms = (n for n in nodes if isinstance(n, ast.ImportFrom) and n.module)
    return texts, imports | {f"{n.module}.{alias.name}" for n in froms for alias in n.names}


def _zoo_modules(imports: set[str], zoo: Path) -> Iterator[Path]:
    for top, *below in (name.split(".") for name in imports):
        for depth in range(len(below) + 1 if top == ZOO else 0):
            place = zoo.joinpath(*below[:depth])
            files = [place / "__init__.py", *([place.with_suffix(".py")] if depth else [])]
            yield from filter(os.path.isfile, files)


def _sibling_modules(texts: set[str], imports: set[str], folders: set[Path]) -> Iterator[Path]:
    for folder in folders:
        for text in texts | imports:
            top = text.partition(".")[0]
            if top.isidentifier() and top not in OUR_PACKAGES:
                if os.path.isfile(folder / f"{top}.py"):
                    yield folder / f"{top}.py"
                elif text in imports or os.path.isfile(folder / top / "__init__.py"):
                    yield from (folder / top).rglob("*.py")


def _named_files(texts: set[str], folders: set[Path]) -> Iterator[tuple[str, Path, str | None]]:
    """Yield each string that names a file, with that file and any reason not to send it."""
    for folder in folders:
        for text in texts:
            if not os.path.isfile(file := folder / text):
                continue
            parts, obstacle = Path(text).parts, None
            if os.path.isabs(text) or ".." in parts:
                obstacle = "is not named by a path inside the code's folder"
            elif any(part.startswith(".") for part in parts):
                obstacle = "is hidden"
            elif file.stat().st_size > MAX_SHIPPED_FILE_BYTES:
                obstacle = f"is larger than {MAX_SHIPPED_FILE_BYTES >> 20} MiB"
            yield text, file, obstacle
