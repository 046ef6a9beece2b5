data_dir: /var/lib/lockkeeper
listen:
  api: 172.30.0.2:3129 # Not on the sandbox's network.
  proxy: 172.30.1.2:3128
  dns: 172.30.1.2:53
  transparent: [172.30.1.2:80, 172.30.1.2:443]
sandbox:
  stub_range: 172.30.1.2
