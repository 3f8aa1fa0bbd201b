"""Parse YAML, JSON and XML calibration files into nested dictionaries of strings."""

import math
import re
from typing import Any
from xml.etree import ElementTree

import yaml

# Strings are matched too, so that comment markers inside them are preserved.
_JSON_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\])*+"?)|(?<!:)//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)')
_NULL_VALUES = ("", "~", "null", "none")


class _StringLoader(yaml.BaseLoader):
    """Loads every scalar as a string and ignores tags such as `!!opencv-matrix`."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):  # nested aliases expand exponentially
            raise ValueError("it uses YAML aliases")
        return super().compose_node(parent, index)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = super().construct_mapping(node, deep)
        for key_node, value_node in node.value:
            if self.construct_object(value_node) != mapping[key_node.value]:
                raise ValueError(f"line {key_node.start_mark.line + 1}: {key_node.value!r} has two different values")
        return mapping


def parse_document(text: str) -> Any:
    """Return the first non-empty document in `text`, with every scalar as a string.

    Raises:
        ValueError: `text` is invalid YAML or JSON.
        SyntaxError: `text` is invalid XML.
    """
    if text.startswith("<"):
        return _convert_xml_element(ElementTree.fromstring(text))
    if text.startswith(("{", "/")):
        text = _JSON_STRING_OR_COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n"), text)
    text = re.sub(r"(?m)^%YAML:1\.[0-9]", "", text).expandtabs()  # OpenCV's directive is invalid YAML
    try:
        # `rostopic echo` writes one document per message.
        return next(filter(None, yaml.load_all(text, _StringLoader)), {})
    except yaml.MarkedYAMLError as error:
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"line {line_number}: {error.problem}") from error
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from error


def _convert_xml_element(element: ElementTree.Element) -> Any:
    if not len(element):
        return (element.text or "").strip().strip('"')
    if len(element) > 1 and len({child.tag for child in element}) == 1:
        return [_convert_xml_element(child) for child in element]
    return {child.tag: _convert_xml_element(child) for child in element}


def parse_numbers(value: Any, label: str) -> list[float]:
    """Flatten a string, a nested list or a matrix with a `data` field into numbers.

    Args:
        value: A value from `parse_document`.
        label: The name of the value in error messages.

    Raises:
        ValueError: An element is not a finite number.
    """
    if isinstance(value, dict):
        if "data" not in value:
            raise ValueError(f"{label} must hold numbers, got the keys {list(value)[:5]}")
        return parse_numbers(value["data"], label)
    if isinstance(value, list):
        if any(isinstance(element, str) and element.lower() in _NULL_VALUES for element in value):
            raise ValueError(f"{label} must hold finite numbers, got a null element")
        return [number for element in value for number in parse_numbers(element, label)]
    if value.lower() in _NULL_VALUES:
        return []
    return [_parse_number(token, label) for token in re.split(r"[\s,;\[\]()\"]+", value) if token]


def _parse_number(token: str, label: str) -> float:
    try:
        number = float(token.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{label} must hold finite numbers, got {token[:40]!r}")
    return number
