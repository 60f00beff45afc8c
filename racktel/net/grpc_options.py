"""The Collector's gRPC keys, in grpcio's terms."""

from racktel.config.settings import Duration, Settings, setting
from racktel.net.tls import ClientTls, ServerTls

UNUSED = "Accepted for compatibility; it has no effect."


def milliseconds(**durations: float) -> list[tuple[str, int]]:
    """Options for those that are set."""
    return [
        (f"grpc.{name}_ms", min(round(seconds * 1000), 2**31 - 1))
        for name, seconds in durations.items()
        if seconds
    ]


def check_grpc_tls(tls: ClientTls | ServerTls) -> None:
    """Refuses what grpcio cannot do, since ignoring it would be less strict than was asked."""
    if tls.min_version == "1.3" or tls.max_version != "1.3" or tls.cipher_suites:
        raise ValueError(
            "grpcio always offers TLS 1.2 and 1.3 with its own ciphers; remove `min_version`, "
            "`max_version` and `cipher_suites`, or use OTLP/HTTP"
        )


class ServerParameters(Settings):
    max_connection_idle: Duration = setting("Close when unused this long.", default=Duration(300))
    max_connection_age: Duration = setting("Close at this age; 0 never.", default=Duration(0))
    max_connection_age_grace: Duration = setting("Time for its last calls.", default=Duration(0))
    time: Duration = setting("Ping a client that is silent this long.", default=Duration(120))
    timeout: Duration = setting("The limit for its answer.", default=Duration(20))


class EnforcementPolicy(Settings):
    min_time: Duration = setting("Clients may ping this often.", default=Duration(10))
    permit_without_stream: bool = setting("They may ping between calls.", default=True)


class ServerKeepalive(Settings):
    server_parameters: ServerParameters = setting("What we do.", default=ServerParameters())
    enforcement_policy: EnforcementPolicy = setting(
        "What clients may do.", default=EnforcementPolicy()
    )

    def options(self) -> list[tuple[str, int]]:
        own, policy = self.server_parameters, self.enforcement_policy
        return [
            *milliseconds(
                max_connection_idle=own.max_connection_idle,
                max_connection_age=own.max_connection_age,
                max_connection_age_grace=own.max_connection_age_grace,
                keepalive_time=own.time,
                keepalive_timeout=own.timeout,
            ),
            *milliseconds(**{"http2.min_ping_interval_without_data": policy.min_time}),
            ("grpc.keepalive_permit_without_calls", int(policy.permit_without_stream)),
        ]


class ClientKeepalive(Settings):
    time: Duration = setting(
        "Ping a server that is silent this long; 0 never.", default=Duration(0)
    )
    timeout: Duration = setting("The limit for its answer.", default=Duration(10))
    permit_without_stream: bool = setting("Ping between calls too.", default=False)

    def options(self) -> list[tuple[str, int]]:
        return [
            *milliseconds(keepalive_time=self.time, keepalive_timeout=self.timeout),
            ("grpc.keepalive_permit_without_calls", int(self.permit_without_stream)),
        ]
