"""The store's copy of the site's rules, by which all its writers and readers agree."""

import threading
import time

import sqlalchemy as sa

from racktel.errors import ConfigError
from racktel.jobs.analysis.findings.rule import Rules
from racktel.jobs.analysis.rules_file import parse_rules
from racktel.jobs.storage.database import Database
from racktel.jobs.storage.schema import site_rules

_FRESH_SECONDS = 5.0


class KeptRules:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = threading.Lock()
        self._rules: Rules | None = None
        self._text = ""
        self._fresh_until = 0.0
        self.problem = ""  # why the store's copy is not the one in use

    def current(self) -> Rules:
        """If the copy cannot be used here, as for want of a plugin, the rules stay as they were."""
        with self._lock:
            if time.monotonic() >= self._fresh_until:
                with self._database.reading() as connection:
                    text = connection.scalar(sa.select(site_rules.c.text)) or ""
                self._fresh_until = time.monotonic() + _FRESH_SECONDS
                if text != self._text:
                    self._text = text
                    try:
                        self._rules, self.problem = parse_rules(text, "the store's rules"), ""
                    except ConfigError as error:
                        self.problem = str(error)
            self._rules = self._rules or Rules()
            return self._rules

    def replace(self, rules: Rules) -> bool:
        """Returns whether they differ from those before."""
        with self._lock, self._database.writing() as connection:
            is_new = rules.text != (connection.scalar(sa.select(site_rules.c.text)) or "")
            if is_new:
                insert = self._database.upsert(site_rules).values(key=1, text=rules.text)
                new = {"text": rules.text}
                connection.execute(insert.on_conflict_do_update(index_elements=["key"], set_=new))
            self._fresh_until = 0.0
            return is_new
