package cluster

import (
	"fmt"
	"io"
	"os"
	"syscall"
	"unsafe"
)

// RegkeepOnTerminal runs the binary to its end with both outputs on a
// pseudo-terminal. All that it printed is in the result's Stdout.
func (s *Sandbox) RegkeepOnTerminal(args ...string) Result {
	s.t.Helper()
	binary, err := s.regkeepBinary()
	s.must(err)
	screen, terminal := s.openTerminal()
	defer screen.Close()

	cmd := s.command(binary, args...)
	cmd.Env = append(cmd.Env, "TERM=xterm")
	cmd.Stdout, cmd.Stderr = terminal, terminal
	process := s.spawn(cmd)
	s.must(terminal.Close())
	shown := make(chan []byte, 1)
	go func() {
		text, _ := io.ReadAll(screen) // It ends with EIO when the child has gone.
		shown <- text
	}()
	result := Result{Code: process.Wait(), Stdout: string(<-shown)}
	s.ForbidSecrets("the terminal", result.Stdout)
	return result
}

func (s *Sandbox) openTerminal() (screen, terminal *os.File) {
	s.t.Helper()
	screen, err := os.OpenFile("/dev/ptmx", os.O_RDWR|syscall.O_NOCTTY, 0)
	s.must(err)
	ioctl := func(request uintptr) (value uint32) {
		if _, _, errno := syscall.Syscall(syscall.SYS_IOCTL, screen.Fd(), request, uintptr(unsafe.Pointer(&value))); errno != 0 {
			s.t.Fatalf("set up a pseudo-terminal: %v", errno)
		}
		return value
	}
	ioctl(syscall.TIOCSPTLCK)
	terminal, err = os.OpenFile(fmt.Sprintf("/dev/pts/%d", ioctl(syscall.TIOCGPTN)), os.O_RDWR|syscall.O_NOCTTY, 0)
	s.must(err)
	return screen, terminal
}
