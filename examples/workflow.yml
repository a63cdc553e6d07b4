# A workflow for this repository. Elsewhere, install the package and name the action by its
# repository and commit: see docs/ci.md.
name: test
on: [push, pull_request]
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          # A session can read .git/config.
          persist-credentials: false
      - run: cargo xtask setup && cargo build --release --bin pass-agent
      - uses: ./
        with:
          program: target/release/pass-agent
          profile: rust
          flags: --write .
          run: cargo test --package pass-common
