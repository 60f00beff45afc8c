"""Which of the Go Collector's components stay with it, and what to tell their users."""

from racktel.errors import ConfigError

_SIDE_BY_SIDE = """\
To keep those parts, run the Go Collector beside racktel and join the two over OTLP:
  its receivers: leave them in its file, with the exporter
      otlp_grpc: {endpoint: "localhost:4317", tls: {insecure: true}}
    which sends to racktel's `otlp` receiver;
  its processors, connectors and exporters: leave them in its file, behind the receiver
      otlp: {protocols: {grpc: {endpoint: "localhost:14317"}}}
    and give racktel's pipeline an `otlp_grpc` exporter for that address.
Then take them out of racktel's file. See docs/from-the-collector.md."""

# Names are compared without underscores, as the Collector has come to write most both ways.
_KINDS = {
    "receivers": {
        "watches a whole cluster": "k8scluster k8sobjects k8sevents kubeletstats receivercreator",
        "reads an application": """apache dockerstats elasticsearch haproxy httpcheck jmx kafka
            kafkametrics memcached mongodb mysql oracledb podmanstats postgresql rabbitmq redis
            snmp sqlquery sqlserver sshcheck tcpcheck vcenter zookeeper""",
        "speaks a protocol that racktel does not": """carbon collectd fluentforward loki opencensus
            otelarrow otlpjsonfile prometheusremotewrite skywalking statsd tcplog udplog
            webhookevent windowseventlog""",
    },
    "processors": {
        "samples traces": "tailsampling probabilisticsampler groupbytrace",
        "has no counterpart here": """cumulativetodelta deltatorate genainormalizer geoip
            groupbyattrs interval logdedup metricsgeneration metricstarttime schema span""",
    },
    "exporters": {
        "writes to a system that racktel does not": """cassandra kafka loadbalancing loki opensearch
            otelarrow pulsar rabbitmq syslog""",
    },
    "extensions": {
        "serves the Go Collector's own components": """dockerobserver headerssetter hostobserver
            jaegerremotesampling k8sleaderelector k8sobserver oauth2client oidc opamp sigv4auth""",
    },
}
_VENDORS = """alibaba aws azure clickhouse cloudflare coralogix datadog dynatrace elastic google
    honeycomb logicmonitor logzio newrelic sapm sentry signalfx signoz snowflake splunk sumologic"""


def with_advice(error: ConfigError) -> ConfigError:
    """The error, and if part of the file needs the Go Collector, how to use both."""
    text = str(error)
    needs_it = "stays with the Go Collector" in text or "_sd_configs`;" in text
    return ConfigError(f"{text}\n{_SIDE_BY_SIDE}") if needs_it else error


def obstacle(section: str, name: str) -> str | None:
    """Why a type that racktel lacks stays with the Go Collector, if it is known to be one of its.

    The signal of a pipeline is asked for under the section `pipelines`.
    """
    plain = name.replace("_", "").lower()
    why = next((k for k, names in _KINDS.get(section, {}).items() if plain in names.split()), None)
    if section == "connectors":
        why = "is a connector"
    elif (section, name) == ("pipelines", "profiles"):
        why = "is a signal that racktel does not carry"
    elif plain.startswith(tuple(_VENDORS.split())) and not why:
        why = "is a vendor's component"
    return why and f"`{name}` {why}, and stays with the Go Collector"
