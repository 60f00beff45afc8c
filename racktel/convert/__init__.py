"""Translates Telegraf's configuration into racktel's."""
