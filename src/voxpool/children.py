"""Starting one of this package's modules as a child process."""

import sys
from pathlib import Path

# The child must import this very package, however the parent found it, and nothing from the working folder.
_START = """import sys
module, root = sys.argv.pop(1), sys.argv.pop(1)
sys.path[:] = [entry for entry in sys.path if entry]
root in sys.path or sys.path.insert(0, root)
import runpy
runpy.run_module(module, run_name="__main__")"""


def module_command(module: str, *arguments: str) -> list[str]:
    return [sys.executable, "-c", _START.replace("\n", "; "), module, str(Path(__file__).parents[1]), *arguments]
