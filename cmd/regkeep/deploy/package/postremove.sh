#!/bin/sh
# The state directory stays, even on a purge: it holds the history, and leases that may be in use.
case $(systemctl is-system-running 2>/dev/null) in
"" | offline) exit 0 ;;
esac
systemctl daemon-reload
exit 0
