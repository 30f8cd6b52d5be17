package main

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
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

func matches(value, pattern, otherwise string) error {
	if !regexp.MustCompile("^(?:" + pattern + ")$").MatchString(value) {
		return errors.New(otherwise)
	}
	return nil
}

func checkUser(value string) error {
	return matches(value, `\w[\w.-]{0,31}`, "give a user's name, such as consul")
}

func checkName(value string) error {
	return matches(value, `\w[\w./-]*`, "give a name of letters, digits and . / _ -")
}

func checkDatacenter(value string) error {
	return matches(value, `[^,]+`, "give one name; repeat the flag for more")
}

func checkNode(value string) error {
	return matches(value, `[^*]+`, "Consul takes the name literally; leave the flag out to cover every node")
}

func checkCron(value string) error {
	return matches(value, `@(hourly|daily|weekly|monthly|yearly|annually)|[\w*?,/#-]+( +[\w*?,/#-]+){4,6}`, "give a schedule such as '17 * * * *' or @daily")
}

// checkVaultPath keeps out the wildcards and templates of Vault's policies.
func checkVaultPath(value string) error {
	const advice = "give a path in Vault without wildcards, such as consul/creds/web"
	if parts := strings.Split(value, "/"); parts[0] == "v1" || slices.Contains(parts, "..") || slices.Contains(parts, ".") {
		return errors.New(advice)
	}
	return matches(value, `[\w.@-]+(/[\w.@-]+)+`, advice)
}

func checkListener(value string) error {
	host, port, err := net.SplitHostPort(value)
	if n, portErr := strconv.ParseUint(port, 10, 16); err != nil || portErr != nil || n == 0 || strings.ContainsAny(host, "/ @") {
		return errors.New("give a host and a port, such as 127.0.0.1:9180")
	}
	return nil
}

func checkURL(value string) error {
	if socket, ok := strings.CutPrefix(value, "unix://"); ok {
		return checkPath(socket)
	}
	u, err := url.Parse(value)
	switch {
	case err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "" || u.RawQuery != "" || u.Fragment != "":
		return errors.New("give an http or https URL, or unix:///path")
	case u.User != nil:
		return errors.New("others can read what init prints; leave the user and password out")
	case u.Port() != "":
		return checkListener(u.Host)
	}
	return nil
}

func checkServer(value string) error {
	if strings.Contains(value, "://") {
		return checkURL(value)
	}
	if checkListener(value) != nil || strings.HasPrefix(value, ":") {
		return errors.New("give host:port, an http or https URL, or unix:///path")
	}
	return nil
}

// checkGatewayAddr is stricter than the daemon, since systemd resolves no names.
func checkGatewayAddr(value string) error {
	const maxSocketPath = 103
	if socket, ok := strings.CutPrefix(value, "unix://"); ok {
		if len(socket) > maxSocketPath {
			return fmt.Errorf("the socket's path is longer than %d bytes; choose a shorter one", maxSocketPath)
		}
		return checkPath(socket)
	}
	if addr, err := netip.ParseAddrPort(value); err != nil || !addr.Addr().IsLoopback() || addr.Port() == 0 {
		return errors.New("give unix:///path, or a loopback IP address and a port such as 127.0.0.1:8599")
	}
	return nil
}
