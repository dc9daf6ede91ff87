"""Python imports this as it starts. It turns the watch on, and then runs the one that it hides."""

import importlib
import os
import sys

_here, _this = os.path.dirname(__file__), sys.modules["sitecustomize"]
if sys.hexversion >= 0x03090000:
    importlib.import_module("looplab_watch").start()
    if os.environ.pop("LAB_WARM_RUNS", None):
        importlib.import_module("looplab_warm")
    elif "LAB_IMPORTS" in os.environ:
        importlib.import_module("looplab_warm").record_imports(os.environ.pop("LAB_IMPORTS"))
sys.path[:] = [each for each in sys.path if each != _here]
del sys.modules["sitecustomize"]
try:
    importlib.import_module("sitecustomize")
except ImportError as error:
    if getattr(error, "name", "sitecustomize") != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _this)
