#!/bin/sh
# Restarts a daemon that is running. Never starts or enables one: it has to be configured first.

# dpkg also runs this to take back a removal or an upgrade that failed.
case $1 in
abort-*) exit 0 ;;
esac

# On a first install, dpkg names no earlier version.
example=${DPKG_ROOT:-}/usr/share/regkeep/regkeep.hcl
settings=${DPKG_ROOT:-}/etc/regkeep/regkeep.hcl
if [ "$1 ${2:-}" = "configure " ] && [ -e "$example" ] && [ ! -e "$settings" ]; then
	install -m 644 "$example" "$settings"
fi

# A drop-in that an earlier release printed fails Consul's start whenever `regkeep wait` fails.
for file in "${DPKG_ROOT:-}"/etc/systemd/system/consul.service.d/*.conf; do
	grep -qs '^ExecStartPre=[/"].*regkeep"\{0,1\} wait\( \|$\)' "$file" || continue
	echo "regkeep: changing $file, so that Consul can start without regkeep"
	sed -i --follow-symlinks -e 's/^ExecStartPre=\([/"].*regkeep"\{0,1\} wait\( \|$\)\)/ExecStartPre=-\1/' \
		-e 's/^Wants=regkeep.service$/& regkeep-consul-start.service/' "$file"
done

case $(systemctl is-system-running 2>/dev/null) in
"" | offline) exit 0 ;;
esac
systemctl daemon-reload
[ "$(systemctl show -p LoadState --value regkeep.service)" = loaded ] || exit 0

pid=$(systemctl show -p MainPID --value regkeep.service)
if [ "${pid:-0}" != 0 ] && ! "${DPKG_ROOT:-}"/usr/bin/regkeep validate -daemon "$pid" >/dev/null; then
	echo "regkeep: the new version is installed, but refuses the settings, so the old daemon goes on running." >&2
	echo "regkeep: mend them, then run 'dpkg --configure regkeep', or with rpm 'systemctl restart regkeep'." >&2
	exit 1
fi
systemctl try-restart regkeep.service
