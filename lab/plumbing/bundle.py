"""Where the built-in scripts and fixtures are: inside the wheel, or beside it in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_ROOT = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent

SCRIPTS = _ROOT / "scripts"
FIXTURES = _ROOT / "fixtures"
