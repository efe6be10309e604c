#!/usr/bin/env bash
# Runs the tests on several torch releases, each in its own environment under .venv-torch-VERSION.
#
#   scripts/check_torch_versions.sh [VERSION...]     default: 2.11.0 2.14.1 newest
#
# An environment that exists is reused. PYTEST_ADDOPTS narrows the tests.
set -uo pipefail
cd "$(dirname "$0")/.."
[ $# -gt 0 ] || set -- 2.11.0 2.14.1 newest

report="" status=0
for version in "$@"; do
    environment=".venv-torch-$version"
    requirement="torch==$version"
    [ "$version" != newest ] || requirement=torch
    if { [ -x "$environment/bin/pip" ] || python3 -m venv "$environment"; } &&
        "$environment/bin/pip" install --quiet --upgrade "$requirement" torchvision -e '.[dev]' &&
        "$environment/bin/pytest"; then
        result=passed
    else
        result=FAILED status=1
    fi
    installed=$("$environment/bin/pip" list --format=freeze | sed -n 's/^torch==//p')
    report+="torch $version ($installed): $result"$'\n'
done
printf '\n%s' "$report"
exit "$status"
