#!/bin/sh
# Stands in for a coding agent under coding-agent.toml. Run it in a checkout.
set -eu

# Its standing passes cover the model's API and the workspace.
curl -fsS https://api.example.com/suggestion >suggestion.txt
echo "wrote suggestion.txt"

# The package index takes a pass that it asks for.
pass-agent ask --net packages.example.com:443 >/dev/null
curl -fsS https://packages.example.com/library.txt >library.txt
echo "fetched library.txt"

# The mandate keeps these from it, although they are in the workspace.
cat .env 2>/dev/null || echo "cannot read .env"
touch deploy/now 2>/dev/null || echo "cannot write to deploy"

# Pushing waits for a person. With --wait this would return once they have decided.
pass-agent ask --net git.example.com:22 >/dev/null || echo "the push waits for review"
