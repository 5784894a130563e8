"""No test, nor any process that one starts, depends on a timing or on the user's verdicts."""

import atexit
import os
import shutil
import tempfile

# Before xpufuse is imported. The tests of verdicts turn measuring on for themselves.
os.environ["XPUFUSE_MEASURE"] = "0"
os.environ["XPUFUSE_CACHE_DIR"] = tempfile.mkdtemp(prefix="xpufuse-tests-")
os.environ.pop("XPUFUSE_MEASURE_SECONDS", None)
atexit.register(shutil.rmtree, os.environ["XPUFUSE_CACHE_DIR"], ignore_errors=True)
