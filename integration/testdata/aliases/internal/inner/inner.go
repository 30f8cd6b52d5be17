// Package inner has the types that package aliases exports.
package inner

type Kind string

const Plain Kind = "plain"

type Item struct {
	Kind     Kind
	Children map[Kind][]*Item
}

type OldItem = Item

func (i Item) Equal(other OldItem) bool { return i.Kind == other.Kind }
func (i *Item) Add(children ...Item)    {}

type Finder interface{ Find(Kind) List[Item] }

type List[T any] struct{ Items []T }
