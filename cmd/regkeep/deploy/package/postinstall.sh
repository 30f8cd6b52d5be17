#!/bin/sh
# Restarts a daemon that is running. Never starts or enables one: it has to be configured first.
case $(systemctl is-system-running 2>/dev/null) in
"" | offline) exit 0 ;;
esac
systemctl daemon-reload
systemctl try-restart regkeep.service
exit 0
