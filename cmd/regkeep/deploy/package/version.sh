#!/bin/sh
# version.sh          prints the version of the checkout in the working directory
# version.sh VERSION  prints VERSION in a form that dpkg and rpm accept and sort rightly
set -eu

if [ $# -eq 1 ]; then
	# Commits after a tag sort above it (+), and a pre-release below its release (~).
	version=$(printf '%s\n' "$1" | sed -E 's/^v//; s/-([0-9]+)-g([0-9a-f]+)/+\1.g\2/; s/-dirty$/+dirty/; s/-/~/; s/-/./g')
	case $version in
	"" | [!0-9]* | *[!0-9A-Za-z.+~]*)
		echo "\"$1\" cannot be a package's version; give one such as 1.2.0 or 1.2.0-rc1" >&2
		exit 2
		;;
	esac
	echo "$version"
elif [ ! -e .git ] || ! count=$(git rev-list --count HEAD 2>/dev/null); then
	echo 0.0.0-unknown # An unpacked archive, perhaps inside somebody else's repository.
elif described=$(git describe --tags --match 'v[0-9]*' --dirty 2>/dev/null); then
	echo "${described#v}"
else
	echo "0.0.0-$count-g$(git describe --always --exclude '*' --dirty)"
fi
