# The image's settings, until others are mounted over them. Publish the API only where sandboxes cannot reach it.
data_dir: /var/lib/lockkeeper
listen:
  proxy: 0.0.0.0:3128
  api: 0.0.0.0:3129
log: {format: json}
