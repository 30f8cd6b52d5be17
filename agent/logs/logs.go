// Package logs makes the logger of every command.
package logs

import (
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/hashicorp/go-hclog"

	"regkeep/registry"
)

// maxRecord bounds a whole record of the text log.
const maxRecord = 8 << 10

// New returns a logger for a level such as "info". In both formats a record is one line.
// Text shortens long values; JSON keeps them whole.
func New(w io.Writer, level string, asJSON bool) hclog.Logger {
	options := &hclog.LoggerOptions{Name: "regkeep", Output: w, Level: hclog.LevelFromString(level), JSONFormat: asJSON}
	if asJSON {
		return hclog.New(options)
	}
	options.Output = recordWriter{w}
	return textLogger{hclog.New(options)}
}

// recordWriter gets one record with each Write, and makes it one line. It is for
// what does not pass through textLogger, such as the messages of net/http.
type recordWriter struct{ w io.Writer }

func (r recordWriter) Write(record []byte) (int, error) {
	line := registry.Escape(strings.TrimSuffix(string(record), "\n"))
	_, err := io.WriteString(r.w, registry.Shorten(line, maxRecord)+"\n")
	return len(record), err
}

// textLogger cleans each value before hclog sees it, since hclog gives a value
// with a line end a layout of several lines.
type textLogger struct{ hclog.Logger }

func (l textLogger) Log(level hclog.Level, message string, args ...any) {
	if level >= l.GetLevel() {
		l.Logger.Log(level, message, oneLineEach(args)...)
	}
}

func (l textLogger) Trace(message string, args ...any) { l.Log(hclog.Trace, message, args...) }
func (l textLogger) Debug(message string, args ...any) { l.Log(hclog.Debug, message, args...) }
func (l textLogger) Info(message string, args ...any)  { l.Log(hclog.Info, message, args...) }
func (l textLogger) Warn(message string, args ...any)  { l.Log(hclog.Warn, message, args...) }
func (l textLogger) Error(message string, args ...any) { l.Log(hclog.Error, message, args...) }

func (l textLogger) Named(name string) hclog.Logger { return textLogger{l.Logger.Named(name)} }

func (l textLogger) With(args ...any) hclog.Logger {
	return textLogger{l.Logger.With(oneLineEach(args)...)}
}

func oneLineEach(args []any) []any {
	args = slices.Clone(args)
	for i, arg := range args {
		text := fmt.Sprint(arg)
		if line := registry.OneLine(text); line != text {
			args[i] = line
		}
	}
	return args
}
