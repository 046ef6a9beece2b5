description: git and gh at GitHub. They read freely, and you are asked before a push or a write
allow:
  - {host: "github.com:443", download_only: true, otherwise: ask}
  - {host: "api.github.com:443", download_only: true, graphql: /graphql, otherwise: ask}
  - {host: "uploads.github.com:443", download_only: true, otherwise: ask}
  # Where GitHub keeps archives, files and the assets of releases. The token is not sent there.
  - {host: "codeload.github.com:443", download_only: true}
  - {host: "objects.githubusercontent.com:443", download_only: true}
  - {host: "raw.githubusercontent.com:443", download_only: true}
  - {host: "release-assets.githubusercontent.com:443", download_only: true}
secrets:
  # `export GH_TOKEN=$(gh auth token)` sets it from a sign-in of gh.
  GH_TOKEN:
    or: [GITHUB_TOKEN]
    hosts: [api.github.com, uploads.github.com]
    git:
      - host: github.com
        paths: ["/*/*/info/refs", "/*/*/git-upload-pack", "/*/*/git-receive-pack", "/*/*/info/lfs/**"]
env:
  - GH_NO_UPDATE_NOTIFIER=1
git:
  # The sandbox has no SSH key, so a remote that was cloned by SSH is reached by HTTPS.
  url.https://github.com/.insteadOf: ["git@github.com:", "ssh://git@github.com/"]
