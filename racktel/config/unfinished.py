"""Checks the settings of a component that is switched off, and whose variables may be unset."""

import os
import types
from typing import Any, Union, get_args, get_origin

from racktel.config.bind import bind, field_types, is_settings, known_keys, mapping, of_type
from racktel.config.document import Node, variables
from racktel.config.mistakes import Mistakes


def check_unfinished(node: Node, kind: Any, path: str, mistakes: Mistakes) -> None:
    """Every key must be known. A value is judged only if all that it refers to is there."""
    with mistakes.noting():
        if _is_complete(node):
            bind(node, kind, path)
            return
        is_union = get_origin(kind) in (Union, types.UnionType)
        options = get_args(kind) if is_union else (kind,)
        if len(blocks := list(filter(is_settings, options))) > 1:
            options = (of_type(node, blocks, path),)
        for option in options:
            if isinstance(node.content, dict) and is_settings(option):
                kinds = {k.removesuffix("_"): v for k, v in field_types(option).items()}
                for key, child in known_keys(node, path, kinds, mistakes).items():
                    if child.content is not None:
                        check_unfinished(child, kinds[key], f"{path}.{key}", mistakes)
            elif isinstance(node.content, dict) and get_origin(option) is dict:
                for key, child in mapping(node, path).items():
                    check_unfinished(child, get_args(option)[1], f"{path}.{key}", mistakes)
            elif isinstance(node.content, list) and get_origin(option) is list:
                for index, child in enumerate(node.content):
                    check_unfinished(child, get_args(option)[0], f"{path}[{index}]", mistakes)


def _is_complete(node: Node) -> bool:
    if isinstance(node.content, list | dict):
        children = node.content.values() if isinstance(node.content, dict) else node.content
        return all(map(_is_complete, children))
    return "${file:" not in (node.content or "") and all(map(os.environ.get, variables(node)))
