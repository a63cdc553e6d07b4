#!/bin/sh
# A CI job under ci-job.toml: fetch a dependency, build, and upload once. Run it in a checkout.
set -eu

mkdir -p build
curl -fsS https://deps.example.com/library.txt >build/library.txt
tar -cf build/app.tar src build/library.txt
curl -fsS --upload-file build/app.tar https://artifacts.example.com/app.tar >/dev/null
echo "uploaded app.tar"
