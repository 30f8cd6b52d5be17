// Package textfile reads the small files that people write by hand, and notices
// when they change: Watch does so in the background, a Reloader at each use. Replace
// writes one.
//
// Whatever an editor did to a file (a byte order mark, UTF-16, Windows or old Mac
// line ends), the caller gets UTF-8 with "\n" line ends. Symbolic links are
// followed on every read, so swapping one changes the content.
package textfile

import (
	"bytes"
	"fmt"
	"io"
	"os"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Read returns the file's text. It refuses anything but a regular file of at
// most limit bytes. Errors name the path and wrap the operating system's.
func Read(path string, limit int64) ([]byte, error) {
	// Stat comes first because opening a pipe would block.
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a regular file", path)
	}
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	raw, err := io.ReadAll(io.LimitReader(f, limit+1))
	if err != nil {
		return nil, err
	}
	if int64(len(raw)) > limit {
		return nil, fmt.Errorf("%s is larger than the limit of %d KiB", path, limit>>10)
	}
	return Decode(path, raw)
}

// Decode is the part of Read that turns a file's bytes into text. path is for the error.
func Decode(path string, raw []byte) ([]byte, error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(encoding.Nop.NewDecoder()), raw)
	if err != nil {
		return nil, fmt.Errorf("%s: %w; save it as UTF-8", path, err)
	}
	text = bytes.ReplaceAll(text, []byte("\r\n"), []byte("\n"))
	return bytes.ReplaceAll(text, []byte("\r"), []byte("\n")), nil
}
