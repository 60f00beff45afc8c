# A real SPDK target and DMTF's Redfish mockup, in place of the two simulators:
#   echo 512 | sudo tee /proc/sys/vm/nr_hugepages
#   docker compose -f deploy/docker-compose.yml -f deploy/docker-compose.real.yml up
# For a BMC of your own, set RACKTEL_BMC, RACKTEL_BMC_USERNAME and RACKTEL_BMC_PASSWORD; the
# mockup's data stays labelled `simulated`. It needs Compose 2.24.4 or later.
services:
  node1:
    dns: !override [] # the BMC's name is outside
    environment:
      RACKTEL_REAL_SPDK: "true"
      RACKTEL_REAL_BMC: ${RACKTEL_BMC:+true}
      RACKTEL_BMC: ${RACKTEL_BMC:-http://bmc:8000}
      RACKTEL_BMC_USERNAME: ${RACKTEL_BMC_USERNAME:-}
      RACKTEL_BMC_PASSWORD: ${RACKTEL_BMC_PASSWORD:-}
      RACKTEL_BMC_CA_FILE: ${RACKTEL_BMC_CA_FILE:+/etc/racktel/$RACKTEL_BMC_CA_FILE}
      RACKTEL_BMC_SKIP_VERIFY: ${RACKTEL_BMC_SKIP_VERIFY:-false}
  spdk: !override
    image: opiproject/spdk:v23.09
    restart: unless-stopped
    cap_add: [IPC_LOCK]
    ulimits: {memlock: -1}
    volumes: ["/dev/hugepages:/dev/hugepages"]
    working_dir: /usr/libexec/spdk/scripts
    entrypoint: [sh, -ec]
    command:
      - |
        spdk_tgt --no-pci --iova-mode=va --mem-size 512 --cpumask 0x1 &
        ./rpc.py -r 100 framework_wait_init
        for disk in 0 1; do ./rpc.py bdev_malloc_create --name Malloc$$disk 64 512; done
        exec ./rpc_http_proxy.py 0.0.0.0 9009 spdkuser spdkpass
    healthcheck:
      test: [CMD, ./rpc.py, spdk_get_version]
      interval: 10s
      start_period: 1m
  bmc: !override
    image: dmtf/redfish-mockup-server:1.1.8
    restart: unless-stopped
    cap_drop: [ALL]
    healthcheck:
      test: [CMD, python, -Sc, "import socket; socket.create_connection(('127.0.0.1', 8000))"]
      interval: 5s
      start_period: 1m
