// Package leaky exports a function whose result has no public name.
package leaky

import "regkeep/integration/testdata/aliases/internal/inner"

func New() inner.Item { return inner.Item{} }
