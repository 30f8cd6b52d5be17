#!/bin/sh
# root.sh tools      installs the programs that make and boot a container, if they are missing
# root.sh build DIR  makes the root file system of the containers, from this machine's Debian mirror
set -eu

fail() {
	echo "$*" >&2
	exit 2
}

[ "$(id -u)" = 0 ] || fail "make test-systemd boots containers, so run it as root."

if ! command -v debootstrap >/dev/null || ! command -v systemd-nspawn >/dev/null || ! command -v ip >/dev/null; then
	command -v apt-get >/dev/null ||
		fail "make test-systemd needs Debian, with debootstrap, systemd-container and iproute2."
	apt-get update -q
	DEBIAN_FRONTEND=noninteractive apt-get install -q -y --no-install-recommends debootstrap systemd-container iproute2
fi
[ "$1" = build ] || exit 0

root=$2
suite=$(. /etc/os-release && echo "${VERSION_CODENAME:-}")
# This reads apt's sources, and needs no list to have been downloaded.
mirrors=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' "Release: $suite" "Component: main")
mirror=${DEBIAN_MIRROR:-$(echo "$mirrors" | head -n 1)}
[ -n "$mirror" ] || fail "apt has no source for \"$suite\"; set DEBIAN_MIRROR to the URL of a Debian mirror."

rm -rf "$root.partial"
mkdir -p "$root.partial"
debootstrap --variant=minbase --include=systemd,systemd-sysv,dbus,libpam-systemd,polkitd \
	"$suite" "$root.partial" "$mirror"
# The containers install nothing from a mirror, and apt would parse 50 MB of lists in each of them.
rm -f "$root.partial"/var/lib/apt/lists/*_Packages
mv "$root.partial" "$root"
