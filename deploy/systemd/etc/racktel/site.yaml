# Merged over the built-in tier. `systemctl reload racktel` reads it again without losing data.
service:
  telemetry:
    logs: {level: info}

# To read DAOS more often than the rest:
#receivers:
#  daos: {collection_interval: 2s}
