"""Words what Dynamo says about a graph break or a failure as one line, with the file and line."""

import re
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from traceback import FrameSummary
from types import CodeType

import torch

_NOT_THE_MODELS = Path(torch.__file__).parent, Path(__file__).parents[2]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_MOST_CHARACTERS = 160

# By a phrase of Dynamo's, in any of its versions.
_PLAIN = {
    r"Data-dependent (branch|jump)|generic_jump|Dynamic control": "the code branches on a tensor",
    r"Tensor\.item|tolist|[Dd]ata.dependent operator": "the code reads a tensor's value",
    r"[Dd]ynamic shape operator": "an operator's shape depends on a tensor's values",
    r"builtin(:| operator `) ?print": "the code prints",
    r"torch\.compiler\.disable|_dynamo\.disable": "torch.compiler.disable is called",
    r"Unsafe side effect|Mutating a variable not in": "it changes an object outside it",
}


def in_one_line(message: str) -> str:
    for phrase, plain in _PLAIN.items():
        if re.search(phrase, message.partition("Hint:")[0]):
            return plain
    if raised := re.search(r"raised exception (\w+)", message):
        return f"the code raises {raised[1]}"
    if skipped := re.search(r"intentionally marked that the function `([^`]+)`", message):
        return f"Dynamo does not trace {skipped[1]}"
    explanation = re.search(r"^ *Explanation: (.+)", message, re.MULTILINE)
    line = explanation[1] if explanation else message.strip().partition("\n")[0]
    sentence = line.partition(". ")[0].rstrip(". ")
    return sentence if len(sentence) <= _MOST_CHARACTERS else f"{sentence[:_MOST_CHARACTERS]}..."


def first_cause(error: BaseException, kind: type[BaseException]) -> BaseException:
    """Dynamo raises another error where it cannot resume after the first."""
    while isinstance(earlier := error.__cause__ or error.__context__, kind):
        error = earlier
    return error


def last_name_in(source: str) -> str:
    """`rate` for L['module']._modules['drop'].rate."""
    return str(re.findall(r"[A-Za-z_]\w*", source)[-1])


def placed(reason: str, stack: Iterable[FrameSummary] | None, function: CodeType | None) -> str:
    """At the model's innermost line in the stack, or else where the function begins."""
    places = [(function.co_filename, function.co_firstlineno)] if function else []
    places += [(each.filename, each.lineno or 0) for each in stack or () if _is_the_models(each)]
    return f"{reason} ({Path(places[-1][0]).name}:{places[-1][1]})" if places else reason


def _is_the_models(frame: FrameSummary) -> bool:
    path = Path(frame.filename)
    return path.parent != _STANDARD_LIBRARY and not any(map(path.is_relative_to, _NOT_THE_MODELS))
