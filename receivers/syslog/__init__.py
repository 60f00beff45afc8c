"""The `syslog` receiver: RFC 3164 and RFC 5424, over UDP and TCP."""
