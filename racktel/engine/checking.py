"""Finds all that is wrong with a configuration, also in the parts that would not run."""

from racktel.config.document import Node, unset_variables_reported
from racktel.engine.configuration import Config
from racktel.engine.go_collector import with_advice
from racktel.engine.graph import build_member
from racktel.engine.loading import Loader
from racktel.engine.service import Service


@unset_variables_reported()
def check_config(document: Node) -> Config:
    """Raises ConfigError, with a line for each mistake. It opens nothing."""
    loader = Loader(document, check_left_out=True)
    mistakes = loader.mistakes
    with mistakes.noting():
        config = loader.config()
        Service(config)
        return config
    # Some mistakes show only when a component is built, and a graph stops at the first.
    for component in loader.used.values():
        with mistakes.noting():
            build_member(component, [], dict)
    raise with_advice(mistakes.error())
