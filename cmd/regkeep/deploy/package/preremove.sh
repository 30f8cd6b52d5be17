#!/bin/sh
# An upgrade runs this too. On a removal, dpkg passes "remove" and rpm passes 0.
case $1 in
remove | 0) ;;
*) exit 0 ;;
esac

# A drop-in that an earlier release printed fails Consul's start whenever `regkeep wait` fails.
for file in "${DPKG_ROOT:-}"/etc/systemd/system/consul.service.d/*.conf; do
	grep -qs '^ExecStartPre=[/"].*regkeep"\{0,1\} wait\( \|$\)' "$file" || continue
	echo "regkeep: changing $file, so that Consul can start without regkeep"
	sed -i --follow-symlinks -e 's/^ExecStartPre=\([/"].*regkeep"\{0,1\} wait\( \|$\)\)/ExecStartPre=-\1/' \
		-e 's/^Wants=regkeep.service$/& regkeep-consul-start.service/' "$file"
done

command -v systemctl >/dev/null || exit 0
systemctl disable regkeep.socket regkeep.service
case $(systemctl is-system-running 2>/dev/null) in
"" | offline) exit 0 ;;
esac
systemctl stop regkeep.socket regkeep.service regkeep-consul-start.service
exit 0
