# One sandbox whose only neighbour is Lockkeeper. docs/walls.md has the steps.
#
# Containers on one network reach each other, so give each further sandbox a network of its own.
services:
  lockkeeper:
    image: ${LOCKKEEPER_IMAGE:-registry.example.org/lockkeeper:0.1.0}
    command: [serve]
    environment:
      LOCKKEEPER_CONFIG: /etc/lockkeeper/settings.yaml
    cap_drop: [ALL]
    sysctls:
      # It is no router, and listens on 53, 80 and 443 as an ordinary user.
      net.ipv4.ip_forward: "0"
      net.ipv4.ip_unprivileged_port_start: "0"
    volumes:
      - ./settings.yaml:/etc/lockkeeper/settings.yaml:ro
      - data:/var/lib/lockkeeper
    ports: ["127.0.0.1:3129:3129"]
    networks:
      outside: {ipv4_address: 172.30.0.2}
      sandbox: {ipv4_address: 172.30.1.2}

  sandbox:
    image: ${SANDBOX_IMAGE:-registry.example.org/sandbox:1}
    profiles: [sandbox]
    env_file: ${SANDBOX_ENV:-session.env}
    # With no NET_RAW or NET_ADMIN it can neither forge an address nor give itself a route.
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    dns: [172.30.1.2]
    volumes:
      - ./ca.pem:/etc/lockkeeper/ca.pem:ro
      - ./ca.pem:/etc/ssl/certs/ca-certificates.crt:ro
    networks:
      sandbox: {ipv4_address: 172.30.1.3}

networks:
  outside:
    ipam: {config: [{subnet: 172.30.0.0/24}]}
  sandbox:
    internal: true
    # From Docker 28. Without it the host has an address here, and its services can be reached.
    driver_opts: {com.docker.network.bridge.gateway_mode_ipv4: isolated}
    ipam: {config: [{subnet: 172.30.1.0/24}]}

volumes:
  data: {}
