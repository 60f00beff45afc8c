# So that `docker compose up` works here. It needs Compose 2.20 or later.
name: racktel
include: [deploy/docker-compose.yml]
