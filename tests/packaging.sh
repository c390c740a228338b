#!/usr/bin/env bash
# Install the last commit outside the checkout, as a wheel and from a git URL. Each installation must train,
# evaluate, serve and answer a request.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd) work=$(mktemp -d)
trap 'chmod -R u+w "$work"; rm -rf "$work"' EXIT
cd "$work"
"${PYTHON:-python3}" -m venv venv
pip() { venv/bin/pip --quiet "$@"; }

git clone --quiet "$root" source
pip wheel --no-deps ./source
pip install --constraint source/constraints.txt headrace-*.whl
# Nothing can be written to the installation or to the home folder, not even by root.
mkdir home && chmod -R a-w venv home
confined=()
[ "$(id -u)" != 0 ] || confined=(setpriv --bounding-set=-dac_override)
HOME=$work/home XDG_CACHE_HOME=$work/home "${confined[@]}" venv/bin/headrace demo
test -z "$(find venv home -name '*.nbi')"
chmod -R u+w venv

# The wheel came without extras. The command that the error gives must install the missing one.
message=$(venv/bin/headrace serve nothing 2>&1 || true)
grep -F 'headrace[serve]' <<< "$message"
eval "${message#*with: } --quiet"
venv/bin/python source/examples/demo.py | tee answer
grep -qF '"items":["garden-' answer

pip uninstall --yes headrace
pip install --constraint source/constraints.txt "git+file://$root"
venv/bin/python source/examples/demo.py | tee answer
grep -qF '"items":["garden-' answer
echo "Both installations work."
