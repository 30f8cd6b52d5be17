// Package aliases exports internal types as aliases, to test the record of the Go API.
package aliases

import "regkeep/integration/testdata/aliases/internal/inner"

type (
	Entry       = inner.Item
	Finder      = inner.Finder
	Kind        = inner.Kind
	List[T any] = inner.List[T]
)

const Plain = inner.Plain

func First(list inner.List[inner.Item]) *inner.Item { return &list.Items[0] }
