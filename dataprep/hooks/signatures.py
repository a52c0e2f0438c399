"""Decides which of a hook file's functions takes a source's inputs.

The rule: a table gives rows and a dataset gives records, and a hook that requires two arguments
gets every other file whole. Parameters' names play no part.

The driver plans by the answer but doesn't run the file, which may be slow to import or need what
only the workers have. So it reads the signatures from the text, and the workers from the functions.
"""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Collection, Iterator, Mapping
from inspect import Parameter, Signature

from readers.errors import DataprepError

STREAM, BATCH, DATA = "prepare_stream", "prepare_batch", "prepare_data"
SINGLE_FILE = "prepare_data_for_a_single_file"
NAMES = (STREAM, BATCH, DATA, SINGLE_FILE)
ANNOTATIONS = "annotations"

# For each kind of input: the functions that may take it, in order of preference.
_CANDIDATES = {
    "files": (STREAM, SINGLE_FILE, DATA, BATCH),
    "samples": (STREAM, DATA, BATCH),
    "rows": (STREAM, BATCH, DATA),
    "records": (STREAM, DATA, BATCH),
}
_PARAMETERS = {
    "files": ("file_object", "filename"),
    "samples": ("sample",),
    "rows": ("row",),
    "records": ("record",),
}
_AS_FILES = " To give the hook each file whole, add --reader folder."

# The hook functions that a file has. None stands for a signature that the text doesn't show.
Signatures = Mapping[str, Signature | None]


def choose(signatures: Signatures, inputs: str, keywords: Collection[str]) -> str | None:
    """Return the name of the first function that accepts `inputs`.

    If none does, return the first that was meant to, so that `check_call` can explain why not.
    """
    present = [name for name in _CANDIDATES[inputs] if name in signatures]
    fitting = (name for name in present if _fits(signatures[name], name, inputs, keywords))
    return next(fitting, present[0] if present else None)


def takes_files(signatures: Signatures, keywords: Collection[str]) -> bool:
    """Return True if the hook requires `(file_object, filename)`, or its signature is unknown."""
    name = choose(signatures, "files", keywords)
    if name in (STREAM, BATCH):
        return False
    if name is None or (signature := signatures[name]) is None:
        return True
    return _requires_two(signature, keywords)


def check_call(signature: Signature, name: str, inputs: str, keywords: Collection[str]) -> None:
    """Refuse a function that can't be called with one of `inputs` and these keywords."""
    positional = _positional(name, inputs)
    try:
        signature.bind(*positional, **dict.fromkeys(keywords))
    except TypeError as error:
        # The defaults are left out, since one may be a password.
        found = f"{name}({', '.join(signature.parameters)})"
        is_for_files = name == DATA and inputs != "samples" and _requires_two(signature, keywords)
        raise DataprepError(
            f"The source gives {inputs}, so the hook must be {name}({', '.join(positional)}), and "
            f"take what --hook-params gives ({', '.join(keywords) or 'nothing'}); "
            f"it is {found}: {error}." + (_AS_FILES if is_for_files and inputs != "files" else "")
        ) from None


def missing(path: str, inputs: str, signatures: Signatures) -> DataprepError:
    """Build the error for a hook file that has no function for `inputs`."""
    return DataprepError(
        f"{path} has no hook for {inputs}. Define prepare_data({', '.join(_PARAMETERS[inputs])}), "
        "prepare_batch(batch) or prepare_stream(inputs) in it."
        + (_AS_FILES if SINGLE_FILE in signatures and inputs != "samples" else "")
    )


def _requires_two(signature: Signature, keywords: Collection[str]) -> bool:
    """Return True if the function accepts two positional arguments, and can't do with one."""
    parameters = list(signature.parameters.values())
    fits = _fits(signature, DATA, "files", keywords)
    return fits and parameters[:2][-1].default is Parameter.empty


def _positional(name: str, inputs: str) -> tuple[str, ...]:
    return {STREAM: ("inputs",), BATCH: ("batch",)}.get(name, _PARAMETERS[inputs])


def _fits(signature: Signature | None, name: str, inputs: str, keywords: Collection[str]) -> bool:
    if signature is None:
        return True
    named = {key: None for key in (*keywords, ANNOTATIONS) if key in signature.parameters}
    try:
        signature.bind_partial(*_positional(name, inputs), **named)
    except TypeError:
        return False
    return True


def read_signatures(main: bytes, siblings: Collection[bytes]) -> Signatures:
    """Find the hook functions that the source `main` defines, assigns or imports."""
    imported: dict[str, Signature | None] = {}
    for sibling in siblings:
        imported |= {name: found for name, found in _bindings(sibling) if found}
    signatures: dict[str, Signature | None] = {}
    for name, found in _bindings(main):
        signatures |= imported if name == "*" else {name: found or imported.get(name)}
    return signatures


def _bindings(source: bytes) -> Iterator[tuple[str, Signature | None]]:
    waiting: list[ast.AST] = []
    with contextlib.suppress(SyntaxError, ValueError):  # Loading the file reports it.
        waiting.append(ast.parse(source))
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            if node.name in NAMES:
                is_plain = isinstance(node, ast.FunctionDef)
                yield node.name, _signature(node.args) if is_plain else None  # type: ignore[union-attr]
        elif isinstance(node, ast.alias):
            if (name := node.asname or node.name) in (*NAMES, "*"):
                yield name, None
        elif isinstance(node, ast.Name):
            if node.id in NAMES and isinstance(node.ctx, ast.Store):
                yield node.id, None
        else:
            waiting += reversed(list(ast.iter_child_nodes(node)))


def _signature(args: ast.arguments) -> Signature | None:
    """Build a signature of the positional parameters, which decide what a function accepts."""
    if args.vararg:
        return None
    names = [arg.arg for arg in (*args.posonlyargs, *args.args)]
    defaults = [Parameter.empty] * (len(names) - len(args.defaults)) + [None] * len(args.defaults)
    kind = Parameter.POSITIONAL_OR_KEYWORD
    with contextlib.suppress(ValueError):
        return Signature(
            [Parameter(name, kind, default=d) for name, d in zip(names, defaults, strict=True)]
        )
    return None
