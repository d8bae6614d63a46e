name: Release

# A tag publishes. A run that is started by hand only builds.
on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  version:
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    outputs:
      version: ${{ steps.check.outputs.version }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - id: check
        env:
          TAG: ${{ github.event_name == 'push' && github.ref_name || '' }}
        run: |
          version=$(packaging/release/version ${TAG:+"$TAG"})
          echo "version=$version" >>"$GITHUB_OUTPUT"

  binaries:
    needs: version
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    container:
      # The package depends on this release's glibc.
      image: rust:1.95-bookworm
      # The checks use io_uring, and make namespaces.
      options: --privileged --init --ulimit memlock=-1
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Build and try the static binary
        run: packaging/release/static "$(uname -m)" target/dist
      - name: Build and try the Debian package
        run: |
          cargo build --release --locked --bin corestage
          dpkg --install "$(packaging/deb/build target/release/corestage target/dist)"
          packaging/release/smoke /usr/bin/corestage
      - uses: actions/upload-artifact@v4
        with:
          name: binaries-${{ runner.arch }}
          path: target/dist/
          if-no-files-found: error

  image:
    needs: version
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Build the image
        env:
          VERSION: ${{ needs.version.outputs.version }}
        run: |
          docker build --tag corestage \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" \
            --label "org.opencontainers.image.revision=$GITHUB_SHA" \
            --label "org.opencontainers.image.version=$VERSION" .
      - name: Try it from the host
        run: |
          docker run --detach --name server -p 127.0.0.1:9876:9876 -p 127.0.0.1:10911:10911 -p 127.0.0.1:5557:5557 corestage
          curl --fail --retry 60 --retry-delay 1 --retry-all-errors http://127.0.0.1:5557/readyz
          docker cp server:/usr/local/bin/corestage "$RUNNER_TEMP/corestage"
          "$RUNNER_TEMP/corestage" send Greetings hello
          [[ $("$RUNNER_TEMP/corestage" tail Greetings --no-follow --raw) == hello ]]
          [[ $(curl --output /dev/null --write-out '%{http_code}' http://127.0.0.1:5557/) == 403 ]]
          docker stop server
          docker save --output "$RUNNER_TEMP/$(dpkg --print-architecture).tar" corestage
      - uses: actions/upload-artifact@v4
        with:
          name: image-${{ runner.arch }}
          path: ${{ runner.temp }}/*.tar
          if-no-files-found: error

  publish:
    if: github.event_name == 'push'
    needs: [version, binaries, image]
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: write
      packages: write
    env:
      VERSION: ${{ needs.version.outputs.version }}
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          pattern: binaries-*
          merge-multiple: true
          path: dist
      - uses: actions/download-artifact@v4
        with:
          pattern: image-*
          merge-multiple: true
          path: images
      - name: Push the image
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          for architecture in amd64 arm64; do
            docker load --input "images/$architecture.tar"
            docker tag corestage "$image:$VERSION-$architecture"
            docker push "$image:$VERSION-$architecture"
          done
          docker buildx imagetools create --tag "$image:$VERSION" "$image:$VERSION-amd64" "$image:$VERSION-arm64"
      - name: Pack the chart, with that image as its default
        run: |
          sed -i "s|^  repository: corestage$|  repository: ghcr.io/${GITHUB_REPOSITORY,,}|" packaging/helm/corestage/values.yaml
          helm package packaging/helm/corestage --destination dist
      - name: Make the release
        run: |
          awk '/^## / { number++; next } number == 1' CHANGELOG.md >notes.md
          (cd dist && sha256sum -- * >../SHA256SUMS)
          gh release create "v$VERSION" --verify-tag --title "Corestage $VERSION" --notes-file notes.md dist/* SHA256SUMS
