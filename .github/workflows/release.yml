# For a tag such as v1.2.3, builds the packages and the image for each architecture, and drafts a release with them.
name: Release

on:
  push:
    tags: ["v[0-9]*"]

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Build the packages
        run: |
          rustup toolchain install 1.95 --profile minimal
          RUSTUP_TOOLCHAIN=1.95 deploy/release packages
          rm packages/SHA256SUMS
      - name: Check that the tag is the program's version
        run: |
          sudo apt-get install -y ./packages/*.deb
          test "$(lockkeeper --version)" = "lockkeeper ${GITHUB_REF_NAME#v}"
      - name: Build the image
        run: |
          version=${GITHUB_REF_NAME#v}
          docker build -f deploy/Dockerfile -t "lockkeeper:$version" .
          docker run --rm "lockkeeper:$version" --version
          docker save -o "packages/lockkeeper-$version-image-$(uname -m).tar" "lockkeeper:$version"
          gzip -n packages/*.tar
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: packages
          if-no-files-found: error

  draft:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - name: Draft the release, with checksums
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum lockkeeper[-_]* > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --notes "See CHANGELOG.md." lockkeeper[-_]* SHA256SUMS
