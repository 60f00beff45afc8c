# Only sidecars with a certificate of the same authority may send to the node tier.
receivers:
  otlp:
    protocols:
      http:
        tls:
          cert_file: ${env:RACKTEL_TLS_CERT}
          key_file: ${env:RACKTEL_TLS_KEY}
          client_ca_file: ${env:RACKTEL_TLS_CA}
