"""Which entries of a BMC's log are events. Vendors share no words, so this reads their codes."""

import re
from collections.abc import Sequence

from racktel.jobs.events.kinds import event_of
from racktel.jobs.events.model import WHOLE_HOST, Event
from racktel.jobs.identity import storable
from racktel.model.attributes import as_text
from racktel.model.logs import LogRecord, SeverityNumber

from .patterns import LinePattern, first_match

SOURCE = "bmc_log"

# In the sensor's type, the message's id, or the path of the part. The codes with digits are Dell's.
_PART_TYPES = {
    "memory": r"Memory|DIMM|\bMEM\d",
    "gpu": r"(?i:gpu)",
    "cpu": r"Processor|CPUError|\bCPU\d{4}",
    "fan": r"Fan|Pump|Leak|Cooling|\bFAN\d",
    "power": r"Power ?Supply|Voltage|\b(?:PSU|VLT)\d{4}",
    "temperature": r"Temp(?:erature|[A-Z])|Thermal|\bTMP\d",
    "disk": r"Drive|\bPDR\d",
    WHOLE_HOST: r"Hardware|Critical Interrupt|Bus Error|\b(?:HWC|PCI)\d{4}",
}
_CORRECTED = re.compile(r"(?<!un)(?<!non-)correct(?:able|ed)|predictive", re.IGNORECASE)
_OVER = re.compile(r"\bde-?assert", re.IGNORECASE)


def bmc_event(site: Sequence[LinePattern], host: str, entry: LogRecord, at: float) -> Event | None:
    facts = {key.removeprefix("redfish."): as_text(value) for key, value in entry.attributes}
    message, message_id = storable(as_text(entry.body)), storable(facts.get("message_id", ""))
    if matched := first_match(site, message) or first_match(site, f"{message_id}: {message}"):
        return matched[0].event(matched[1], at, host, SOURCE)
    if entry.severity < SeverityNumber.WARN or _OVER.search(f"{facts.get('entry_code')} {message}"):
        return None
    codes = " ".join(
        storable(facts.get(key, "")) for key in ("sensor_type", "message_id", "origin")
    )
    part = next((name for name, sign in _PART_TYPES.items() if re.search(sign, codes)), None)
    # BMCs also call it critical that a certificate could not be exported.
    is_fault = part and entry.severity >= SeverityNumber.ERROR and not _CORRECTED.search(message)
    kind = "bmc_fault" if is_fault else "bmc_warning"
    return event_of(kind, at, host, part or "bmc", message, source=SOURCE)
