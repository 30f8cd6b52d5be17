#!/bin/sh
# An upgrade runs this too. On a removal, dpkg passes "remove" and rpm passes 0.
case $1 in
remove | 0) ;;
*) exit 0 ;;
esac
command -v systemctl >/dev/null || exit 0
systemctl disable regkeep.socket regkeep.service
case $(systemctl is-system-running 2>/dev/null) in
"" | offline) exit 0 ;;
esac
systemctl stop regkeep.socket regkeep.service
exit 0
