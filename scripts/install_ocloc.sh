#!/usr/bin/env bash
# Unpacks Debian unstable's ocloc, which compiles for Intel GPUs, into a folder, as FOLDER/bin/ocloc.
# That of Debian 12 is too old for this SYCL compiler. The system's own packages stay as they are.
set -euo pipefail

mkdir -p "${1:?usage: ${0##*/} FOLDER}"
folder=$(cd "$1" && pwd)
state=$folder/apt
mkdir -p "$state"/{lists/partial,archives/partial,empty} "$folder/bin"
: > "$state/status"

mirror=$(apt-get indextargets --no-release-info --format "\$(REPO_URI)" | grep -m1 '/debian/$' || true)
if [[ -z $mirror ]]; then
  echo "error: apt knows no Debian mirror; install intel-ocloc 25 or newer, and set OCLOC" >&2
  exit 1
fi
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror sid main" > "$state/list"

apt=(apt-get -qq -o Dir::Etc::sourcelist="$state/list" -o Dir::Etc::sourceparts="$state/empty"
  -o Dir::State::lists="$state/lists" -o Dir::State::status="$state/status" -o Dir::Cache="$state"
  -o Acquire::Languages=none -o APT::Sandbox::User="$(id -un)")
"${apt[@]}" update -o APT::Update::Error-Mode=any
"${apt[@]}" install -y --download-only --no-install-recommends intel-ocloc libigc2 libigdfcl2
for package in "$state"/archives/*.deb; do
  dpkg -x "$package" "$folder/root"
done
rm -r "$state"

# It needs a newer C library than the system's, so it starts under its own loader.
libraries=$folder/root/usr/lib/x86_64-linux-gnu
program=$(find "$folder/root/usr/bin" -type f -name 'ocloc*' | head -n 1)
printf '#!/usr/bin/env bash\nexec %q --library-path %q %q "$@"\n' \
  "$libraries/ld-linux-x86-64.so.2" "$libraries" "$program" > "$folder/bin/ocloc"
chmod +x "$folder/bin/ocloc"
