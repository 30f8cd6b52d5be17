package main

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

// takeOwnPath has a document run this very program.
func (p *parameters) takeOwnPath(doc document) error {
	own, err := ownPath()
	if err == nil {
		err = cmp.Or(checkText(own), doc.format.admits(own), checkPath(own))
	}
	if err != nil {
		return fmt.Errorf("give -bin, since the path of this program will not do: %w", err)
	}
	p.Bin = own
	return nil
}

// ownPath prefers the path by which the program was started. If that is a link, it
// outlasts an upgrade, and the file that it points to may not.
func ownPath() (string, error) {
	executable, err := os.Executable()
	if err != nil {
		return "", err
	}
	started, lookErr := exec.LookPath(os.Args[0])
	started, absErr := filepath.Abs(started)
	if lookErr == nil && absErr == nil && isSameFile(started, executable) {
		return started, nil
	}
	return executable, nil
}

func isSameFile(a, b string) bool {
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}
