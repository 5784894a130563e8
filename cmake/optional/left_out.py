"""Installed in place of the native module of a back end that failed to build, beside its log."""

import re
import textwrap
from pathlib import Path

# A compiler's own words, which CMake may quote, say more than CMake's.
COMPILER_ERROR = r"^(.*(\berror( #?[\w-]+)? *:|#error|\bfatal +:|undefined reference).*)"
CMAKE_ERROR = r"^CMake Error.*((\n+  .+)*)"

module = Path(__file__)
log = module.with_name(f"{module.stem.lstrip('_')}-build.log")
text = log.read_text(errors="replace")
error = re.search(COMPILER_ERROR, text, re.MULTILINE) or re.search(CMAKE_ERROR, text, re.MULTILINE)
reason = textwrap.shorten(error[1] if error else text[-300:], 400)
message = f"the back end failed to build, and was left out: {reason}; see {log}"
raise ImportError(message, path=str(log))
