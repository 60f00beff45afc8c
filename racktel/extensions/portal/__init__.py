"""The `portal` extension: the job store as web pages and as JSON, for those who may see it."""

from racktel.extensions.portal.extension import Portal
from racktel.extensions.portal.settings import PortalSettings

__all__ = ["Portal", "PortalSettings"]
