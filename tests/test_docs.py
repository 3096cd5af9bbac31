import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_troubleshooting_quotes_only_messages_that_exist():
    nodes = (node for file in (ROOT / "src").rglob("*.py") for node in ast.walk(ast.parse(file.read_bytes())))
    strings = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    tables = (ROOT / "docs" / "troubleshooting.md").read_text("utf-8").partition("## The audio")[0]
    quoted = re.findall(r"`(.+?)`", "".join(re.findall(r"^\| (`.*?) \|", tables, re.MULTILINE)))
    assert len(quoted) > 20
    assert [message for message in quoted if message not in strings] == []
