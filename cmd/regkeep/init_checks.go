package main

import (
	"cmp"
	"errors"
	"net/netip"
	"path"
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"

	"regkeep/agent/config"
)

// checkText holds for every parameter. An empty one is refused because an unset
// shell variable must not turn one node's policy into every node's.
func checkText(value string) error {
	switch {
	case value == "":
		return errors.New("it is empty; give a value, or leave the flag out")
	case !utf8.ValidString(value) || strings.ContainsFunc(value, func(r rune) bool { return !unicode.IsPrint(r) }):
		return errors.New("it has a character that cannot be printed; remove that")
	case value != strings.TrimSpace(value):
		return errors.New("it begins or ends with a space; remove that")
	}
	return nil
}

func checkPath(value string) error {
	if clean := strings.TrimSuffix(value, "/"); !path.IsAbs(clean) || path.Clean(clean) != clean || clean == "/" {
		return errors.New("give an absolute path below /, with no . or .. or // in it")
	}
	return nil
}

// matching returns a check that the whole of a value matches a pattern.
func matching(pattern, advice string) func(string) error {
	return func(value string) error {
		if !regexp.MustCompile("^(?:" + pattern + ")$").MatchString(value) {
			return errors.New(advice)
		}
		return nil
	}
}

var (
	checkUser       = matching(`\w[\w.-]{0,31}`, "give a user's name, such as consul")
	checkName       = matching(`\w[\w./-]*`, "give a name of letters, digits and . / _ -")
	checkMethod     = matching(`[A-Za-z0-9_][\w-]{0,127}`, "give a name of letters, digits, _ and -")
	checkDatacenter = matching(`[^,]+`, "give one name; repeat the flag for more")
	checkNode       = matching(`[^*]+`, "Consul takes the name literally; leave the flag out to cover every node")
	checkCron       = matching(`@(hourly|daily|weekly|monthly|yearly|annually)|[\w*?,/#-]+( +[\w*?,/#-]+){4,6}`,
		"give a schedule such as '17 * * * *' or @daily")
)

// The address checks below are the daemon's, with what a printed file needs on top:
// a fixed port, a clean path and no password. Their messages do not quote the value.

func checkListener(value string) error {
	if _, port, err := config.SplitListenAddress(value); err != nil || port == 0 {
		return errors.New("give a host and a port, such as 127.0.0.1:9180")
	}
	return nil
}

func checkURL(value string) error {
	if socket, ok := strings.CutPrefix(value, "unix://"); ok {
		return checkPath(socket)
	}
	switch {
	case !strings.Contains(value, "://") || config.CheckServerAddress(value) != nil:
		return errors.New("give an http or https URL, or unix:///path")
	case strings.Contains(value, "@"):
		return errors.New("others can read what init prints; leave the user and password out")
	}
	return nil
}

func checkServer(value string) error {
	if strings.Contains(value, "://") {
		return checkURL(value)
	}
	if checkListener(value) != nil || config.CheckServerAddress(value) != nil {
		return errors.New("give host:port, an http or https URL, or unix:///path")
	}
	return nil
}

// checkGatewayAddr also refuses "localhost", since systemd resolves no names.
func checkGatewayAddr(value string) error {
	if socket, ok := strings.CutPrefix(value, "unix://"); ok {
		return cmp.Or(checkPath(socket), config.CheckGatewayAddress(value))
	}
	if addr, err := netip.ParseAddrPort(value); err != nil || addr.Port() == 0 || config.CheckGatewayAddress(value) != nil {
		return errors.New("give unix:///path, or a loopback IP address and a port such as 127.0.0.1:8599")
	}
	return nil
}
