// Package cleanenv removes the variables by which urfave/cli turns on its own debugging.
// Its trace would print the command line, in which an address may hold a password.
//
// The library reads one of them as it is initialized. Go initializes this package sooner,
// because it needs only syscall, and its path sorts before text/template, which the library needs.
package cleanenv

import "syscall"

func init() {
	_ = syscall.Unsetenv("URFAVE_CLI_TRACING") // It cannot fail.
	_ = syscall.Unsetenv("CLI_TEMPLATE_ERROR_DEBUG")
}
