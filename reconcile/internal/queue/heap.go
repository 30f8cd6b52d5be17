// Package queue has the controller's two queues of units: Timers for those that
// are due at a time, and Work for those that wait for a write. A unit is in each
// at most once. Neither is safe for concurrent use.
package queue

import (
	"container/heap"

	"regkeep/registry"
)

// ordered is what keyed sorts by.
type ordered[P any] interface{ Compare(P) int }

type item[P any] struct {
	key  registry.Key
	rank P
}

// keyed is a heap whose items can be found by key. The exported methods are for container/heap.
type keyed[P ordered[P]] struct {
	items []item[P]
	index map[registry.Key]int
}

func (h *keyed[P]) Len() int           { return len(h.items) }
func (h *keyed[P]) Less(i, j int) bool { return h.items[i].rank.Compare(h.items[j].rank) < 0 }

func (h *keyed[P]) Swap(i, j int) {
	h.items[i], h.items[j] = h.items[j], h.items[i]
	h.index[h.items[i].key], h.index[h.items[j].key] = i, j
}

func (h *keyed[P]) Push(value any) {
	added := value.(item[P])
	if h.index == nil {
		h.index = map[registry.Key]int{}
	}
	h.index[added.key] = len(h.items)
	h.items = append(h.items, added)
}

func (h *keyed[P]) Pop() any {
	last := h.items[len(h.items)-1]
	h.items = h.items[:len(h.items)-1]
	delete(h.index, last.key)
	if len(h.items) == 0 {
		*h = keyed[P]{} // frees what a large rotation needed
	}
	return last
}

func (h *keyed[P]) get(key registry.Key) (rank P, ok bool) {
	i, ok := h.index[key]
	if ok {
		rank = h.items[i].rank
	}
	return rank, ok
}

func (h *keyed[P]) set(key registry.Key, rank P) {
	i, ok := h.index[key]
	if !ok {
		heap.Push(h, item[P]{key, rank})
		return
	}
	h.items[i].rank = rank
	heap.Fix(h, i)
}

func (h *keyed[P]) remove(key registry.Key) {
	if i, ok := h.index[key]; ok {
		heap.Remove(h, i)
	}
}
