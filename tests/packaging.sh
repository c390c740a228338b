#!/usr/bin/env bash
# Install the last commit without extras, as a wheel and from a git URL, and run it from outside the checkout.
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

pip uninstall --yes headrace
pip install --constraint source/constraints.txt "git+file://$root"
venv/bin/headrace demo
printf 'a,y\nx,1\nz,0\n' > logs.csv
message=$(venv/bin/headrace inspect logs.csv --scheduler tcp://127.0.0.1:1 2>&1 || true)
grep -F 'headrace[dask]' <<< "$message"
echo "Both installations work."
