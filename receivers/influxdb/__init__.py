"""The `influxdb` receiver: line protocol over HTTP."""
