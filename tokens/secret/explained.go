package secret

import "errors"

// explainedError has a text that names its cause and the next step.
type explainedError struct{ error }

func (e explainedError) Unwrap() error { return e.error }

// Explained marks an error whose text names its cause and the next step, so that Advise adds no guess to it.
func Explained(err error) error { return explainedError{err} }

// IsExplained reports whether an error wraps one that Explained has marked.
func IsExplained(err error) bool {
	_, explained := errors.AsType[explainedError](err)
	return explained
}

// Advise adds the usual next step to a message that quotes err, unless err has a step of its own.
func Advise(message string, err error, usual string) string {
	if IsExplained(err) {
		return message
	}
	return message + "; " + usual
}
