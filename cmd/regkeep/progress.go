package main

import (
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"time"

	"golang.org/x/term"
)

const (
	// progressAfter keeps a short run from flashing a bar.
	progressAfter = 500 * time.Millisecond
	progressEvery = 100 * time.Millisecond
	progressWidth = 30
	eraseLine     = "\r\x1b[K"
)

// progress is a one-line bar. It draws only on a terminal.
type progress struct {
	w io.Writer // nil if there is no terminal

	mu    sync.Mutex
	next  time.Time
	drawn bool
}

func isTerminal(w io.Writer) bool {
	f, ok := w.(*os.File)
	return ok && term.IsTerminal(int(f.Fd()))
}

func newProgress(w io.Writer) *progress {
	if !isTerminal(w) || os.Getenv("TERM") == "dumb" {
		return &progress{}
	}
	return &progress{w: w, next: time.Now().Add(progressAfter)}
}

func (p *progress) update(phase string, done, total int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.w == nil || total == 0 || time.Now().Before(p.next) {
		return
	}
	p.next, p.drawn = time.Now().Add(progressEvery), true
	filled := progressWidth * min(done, total) / total
	_, _ = fmt.Fprintf(p.w, "%s%s [%s%s] %d/%d", eraseLine, phase, strings.Repeat("#", filled), strings.Repeat("-", progressWidth-filled), done, total)
}

func (p *progress) clear() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.drawn {
		_, _ = io.WriteString(p.w, eraseLine)
	}
}
