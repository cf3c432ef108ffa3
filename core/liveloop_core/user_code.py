"""Functions that users name as `file.py:function` or `module:function`."""

import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from types import CodeType
from typing import Any


def require_function_name(call: str) -> str:
    """Raises ValueError unless it has one of the two forms."""
    source, _, name = call.rpartition(":")
    is_source = source.endswith(".py") or all(part.isidentifier() for part in source.split("."))
    if not (is_source and name.isidentifier() and source.isprintable()):
        raise ValueError(f'must be "file.py:function" or "module:function", not {call!r:.200}')
    return call


def resolve_beside(call: str, folder: Path) -> str:
    """The same function, with a relative file looked for in this folder."""
    if not call.rpartition(":")[0].endswith(".py"):
        return call
    return os.path.abspath(folder / os.path.expanduser(call))


def load_function(call: str) -> Callable[..., Any]:
    """Runs the user's module, and so raises whatever that raises."""
    source, _, name = call.rpartition(":")
    if source.endswith(".py"):
        sys.path.insert(0, str(Path(source).parent))  # it may import its neighbours
        # Not under its own name, which may be that of a module that is loaded already.
        module_name = f"liveloop_user_{hashlib.sha256(os.fsencode(source)).hexdigest()[:16]}"
        spec = importlib.util.spec_from_file_location(module_name, source)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        sys.modules[module_name] = module
        spec.loader.exec_module(module)
    else:
        module = importlib.import_module(source)
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        raise LookupError(f"{Path(source).name} has no function named {name}")
    return function


def require_arguments(function: Callable[..., Any], call: str, described: str, count: int) -> None:
    """Raises TypeError unless it can be called with so many."""
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        raise TypeError(f"{call.rpartition(':')[2]} must take {described}") from None
    except ValueError:
        pass  # a compiled function may have no signature


def describe_failure(error: BaseException) -> str:
    """What was raised, with the last place outside liveloop that it passed through."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame.filename)]
    return f"{type(error).__name__}: {error!s:.200}{_place(frames)}"


def describe_discreetly(error: BaseException, source: str | None = None) -> str:
    """What was raised and where, for code that handles users' text, which a message may quote.

    With the path of a source file, the place is the last in that file, and then any deeper one in another.
    """
    every = list(traceback.walk_tb(error.__traceback__))
    passed = [own for own in every if source in (None, own[0].f_code.co_filename)]
    cause = _cause(error, [frame.f_code for frame, _ in passed]) if source else ""
    described = f"{type(error).__name__}{cause}{_place(traceback.StackSummary.extract(passed))}"
    # Code that was compiled from a string has a name such as <string>, and no file to look at.
    deeper = [own for own in every[-1:] if own not in passed and os.path.isfile(own[0].f_code.co_filename)]
    return f"{described}, from{_place(traceback.StackSummary.extract(deeper))}" if deeper else described


def _cause(error: BaseException, codes: Sequence[CodeType]) -> str:
    """Only what that code spells out, such as a missing key or name, or what the system says."""
    if isinstance(error, OSError) and isinstance(error.errno, int):
        return f": {os.strerror(error.errno)}"
    spelled = {own for code in codes for own in (*code.co_consts, *code.co_names) if isinstance(own, str)}
    if isinstance(error, NameError | AttributeError | ImportError) and error.name in spelled:
        owner = f" of {type(error.obj).__name__}" if isinstance(error, AttributeError) else ""
        return f": {error.name!r}{owner}"
    is_spelled = len(error.args) == 1 and isinstance(error.args[0], str) and error.args[0] in spelled
    return f": {error.args[0]!r:.200}" if is_spelled else ""


def _place(frames: Sequence[traceback.FrameSummary]) -> str:
    return f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""


def _is_users(filename: str) -> bool:
    packages = ("liveloop_cli", "liveloop_core", "liveloop_policies", "liveloop_trainer")
    return "importlib" not in filename and not any(part in packages for part in Path(filename).parts)
