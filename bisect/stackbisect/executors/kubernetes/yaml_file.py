"""Reads YAML into values that know their lines, so that an error of the cluster can name one."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from stackbisect.model.errors import UsageError
from stackbisect.system.text import decode

_MOST_BYTES, _MOST_VALUES, _DEEPEST = 1_000_000, 50_000, 50
_TABLES_OF_TEXT = ("labels", "annotations", "nodeSelector", "matchLabels")
_NOT_TEXT = tuple(f"tag:yaml.org,2002:{it}" for it in ("int", "float", "bool"))


class Table(dict[str, Any]):
    """A YAML mapping, with its own line and that of each key."""

    def __init__(self, line: int = 1) -> None:
        super().__init__()
        self.line = line
        self.lines: dict[str, int] = {}

    def line_of(self, key: str) -> int:
        return self.lines.get(key, self.line)


def read_documents(path: Path) -> list[Any]:
    """Returns the file's documents that are not empty, without null values. Raises UsageError.

    Where Kubernetes takes only text, as for a label or a variable, `1.10` and `on` are text.
    """
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
        if len(content) > _MOST_BYTES:
            raise UsageError(f"{path} is too large for a pod.", "Check the path.")
        nodes = list(yaml.compose_all(decode(content, errors="strict"), yaml.SafeLoader))
        reader = _Reader(path)
        return [it for node in nodes if (it := reader.value(node, ())) is not None]
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.", "Check the path.") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = f"{path}:{line}: this is not valid YAML: {error.problem}."
        raise UsageError(cause, "Correct that line, and indent with spaces.") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"{path} is not valid YAML.", "Give a file with a pod.") from error


def line_at(value: Any, path: str) -> int | None:
    """Returns the last line that is known on the way along a path such as `spec.volumes[1].name`.

    Kubernetes leaves the index out of some paths. The first item with the next key is then taken.
    """
    line = None
    for index, name in re.findall(r"\[([^]]*)\]|([^.[]+)", path):
        key = index or name
        if isinstance(value, list):
            if key.isdecimal() and int(key) < len(value):
                value = value[int(key)]
                line = value.line if isinstance(value, Table) else line
                continue
            value = next((it for it in value if isinstance(it, dict) and key in it), None)
        if not isinstance(value, dict):
            break
        line = value.lines.get(key, line) if isinstance(value, Table) else line
        value = value.get(key)
    return line


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path, self._values, self._loader = path, 0, yaml.SafeLoader("")

    def value(self, node: yaml.Node, keys: Sequence[str]) -> Any:
        self._values += 1
        if self._values > _MOST_VALUES or len(keys) > _DEEPEST:
            raise self._error(node, "this is too large, or holds itself.", "Use fewer aliases.")
        if isinstance(node, yaml.MappingNode):
            return self._table(node, keys)
        if isinstance(node, yaml.SequenceNode):
            return [self.value(it, (*keys, "")) for it in node.value]
        if node.tag.endswith(":null"):
            return None
        is_text = keys[-1:] == ("value",) or keys[-2:] == ("values", "")
        is_text |= len(keys) > 1 and keys[-2] in _TABLES_OF_TEXT
        if is_text or node.tag not in _NOT_TEXT:
            return node.value
        try:
            return self._loader.construct_object(node)
        except (ValueError, LookupError) as error:
            raise self._error(node, "this is not what its tag says.", "Drop the tag.") from error

    def _table(self, node: yaml.MappingNode, keys: Sequence[str]) -> Table:
        table, seen = Table(node.start_mark.line + 1), set()
        merged = [value for key, value in node.value if key.tag.endswith(":merge")]
        for source in (self.value(it, (*keys, "<<")) for it in merged):
            for other in reversed(source if isinstance(source, list) else [source]):
                if not isinstance(other, Table):
                    raise self._error(node, "<< merges what is no mapping.", "Correct its alias.")
                table.update(other)
                table.lines.update(other.lines)
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "this key is not text.", "Fill in any {{ placeholder }}.")
            if key.value in seen:
                raise self._error(key, f"{key.value} is given twice.", "Keep one.")
            seen.add(key.value)
            if value not in merged and (it := self.value(value, (*keys, key.value))) is not None:
                table[key.value], table.lines[key.value] = it, key.start_mark.line + 1
        return table

    def _error(self, node: yaml.Node, cause: str, remedy: str) -> UsageError:
        return UsageError(f"{self._path}:{node.start_mark.line + 1}: {cause}", remedy)
