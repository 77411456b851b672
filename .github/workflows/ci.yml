name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Let an ordinary user make namespaces
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      # The checks need Debian, root and loop devices. The image has the minimum Rust version and a git with reftable,
      # and the volumes put the scratch trees on a real filesystem.
      - name: Run the checks
        run: >
          docker run --rm --init --privileged --volume /dev:/dev --volume /tmp --volume /var/tmp --volume /build
          --volume "$PWD:/checkout:ro" rust:1.95-trixie sh -ec 'cp -r /checkout/. /build; /build/.ci/run'
