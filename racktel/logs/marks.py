"""Resource attributes of logs that only racktel may set."""

from types import MappingProxyType

# `kernel` on the kernel's own lines. `log_labels` takes it off whatever a sender brings.
WRITER, KERNEL = "racktel.log.writer", "kernel"
# A batch's origin cannot be forged: a sender's headers arrive there under `metadata.`.
FROM_KERNEL_LOG = MappingProxyType({"receiver": "kernel_log"})

# A tier whose `log_labels` has checked the marks says so in this header. Its own senders cannot
# make it send one, and a node of the first release, which passes on anything, sends none.
CHECKED = "racktel-marks", "checked"

USER = "job.user"
# The line is the node's, and bears a job only because that job had the node to itself.
INFERRED = "job.inferred"
